"""Sequence packing: fits samples into rows of a fixed capacity, by their lengths alone."""

from bisect import bisect_right
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[Any], capacity: int) -> list[list[int]]:
    """Divide `lengths` into rows that each sum to at most `capacity`, with little padding.

    The rows hold lengths, not indices. This is the minimum bin slack heuristic for bin packing (MBS' in
    Fleszar and Hindi, 2002), run on the histogram of the lengths:

    1. Start a row with the longest sample that is left.
    2. Complete it with the subset of the others that leaves the least padding.
    3. Repeat that row as often as the remaining samples allow, and go back to 1.
    """
    values, counts = np.unique(lengths, return_counts=True)
    sizes: list[int] = values.tolist()  # the distinct lengths that are left, in ascending order
    remaining = dict(zip(sizes, counts.tolist(), strict=True))
    if sizes and not (sizes[0] > 0 and sizes[-1] <= capacity):
        raise ValueError(f"Lengths must be from 1 to {capacity}, not {sizes[0]} to {sizes[-1]}.")
    rows: list[list[int]] = []
    while sizes:
        longest = sizes[-1]
        remaining[longest] -= 1
        row = [longest, *_find_best_subset(sizes, remaining, capacity - longest)]
        remaining[longest] += 1
        row_counts = Counter(row)
        repeats = min(remaining[size] // count for size, count in row_counts.items())
        rows += [row] * repeats
        for size, count in row_counts.items():
            remaining[size] -= count * repeats
            if not remaining[size]:
                del sizes[bisect_right(sizes, size) - 1]
    return rows


def _find_best_subset(sizes: list[int], remaining: dict[int, int], capacity: int) -> list[int]:
    """Return lengths with the largest sum up to `capacity`, using each at most `remaining[length]` times.

    This is subset sum by dynamic programming on a bit set, in which bit n says that some subset leaves n
    free. It tries the longest first and stops at the first exact fit, which saves the short samples for later
    rows.
    """
    reachable = 1 << capacity
    history: list[tuple[int, int]] = []  # each size that was added, and the bit set before it
    for size in reversed(sizes[: bisect_right(sizes, capacity)]):
        count = remaining[size]
        while count and not reachable & 1:
            extended = reachable | reachable >> size
            if extended == reachable:
                break
            history.append((size, reachable))
            reachable = extended
            count -= 1
        if reachable & 1:
            break

    # Backtrack from the lowest bit. A size is needed if the bit was not set without it.
    bit = reachable & -reachable
    subset = []
    for size, reachable_before in reversed(history):
        if not reachable_before & bit:
            subset.append(size)
            bit <<= size
    return subset


def pack_in_order(lengths: NDArray[Any], capacity: int) -> list[int]:
    """Pack samples without reordering them (next fit), and return the `rows + 1` offsets between the rows."""
    ends = np.cumsum(lengths, dtype=np.int64)
    # For each sample, the offset at which a row that starts with it would end.
    row_ends = np.searchsorted(ends, ends - lengths + capacity, side="right").tolist()
    offsets = [0]
    while offsets[-1] < len(row_ends):
        offsets.append(row_ends[offsets[-1]])
    return offsets
