"""Packs samples into rows. Only their lengths matter here."""

from bisect import bisect_right
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[Any], capacity: int) -> list[list[int]]:
    """Returns rows of lengths that hold each of `lengths` once, and sum to at most `capacity`.

    A row opens with the longest sample left, and is closed by the subset of the rest that fills it best.
    The work is on the histogram: a row is repeated for as long as its lengths last.
    """
    values, counts = np.unique(lengths, return_counts=True)
    sizes: list[int] = values.tolist()
    left = dict(zip(sizes, counts.tolist(), strict=True))
    if sizes and not (sizes[0] > 0 and sizes[-1] <= capacity):
        raise ValueError(f"Lengths must be from 1 to {capacity}, not {sizes[0]} to {sizes[-1]}.")
    rows: list[list[int]] = []
    while sizes:
        longest = sizes[-1]
        left[longest] -= 1
        row = [longest, *_best_subset(sizes, left, capacity - longest)]
        left[longest] += 1
        used = Counter(row)
        repeats = min(left[size] // count for size, count in used.items())
        rows += [row] * repeats
        for size, count in used.items():
            left[size] -= count * repeats
            if not left[size]:
                del sizes[bisect_right(sizes, size) - 1]
    return rows


def _best_subset(sizes: list[int], left: dict[int, int], room: int) -> list[int]:
    """Subset-sum over bit sets. It stops at the first exact fit, which spares the short samples for later."""
    full = 1 << room
    mask = 2 * full - 1
    reachable = 1
    tried: list[tuple[int, int]] = []  # (a size, the sums that were reachable without it)
    for index in range(bisect_right(sizes, room) - 1, -1, -1):
        size = sizes[index]
        count = left[size]
        while count and reachable < full and (grown := (reachable | reachable << size) & mask) != reachable:
            tried.append((size, reachable))
            reachable, count = grown, count - 1
        if reachable >= full:
            break
    total = reachable.bit_length() - 1
    chosen = []
    for size, before in reversed(tried):
        if not before >> total & 1:
            chosen.append(size)
            total -= size
    return chosen


def pack_in_order(lengths: NDArray[Any], capacity: int) -> list[int]:
    """Fills each row with the next samples that fit. Returns the n + 1 offsets between the rows."""
    ends = np.cumsum(lengths, dtype=np.int64)
    # For each sample, where a row that opens with it would end.
    closes = np.searchsorted(ends, ends - lengths + capacity, side="right").tolist()
    offsets = [0]
    while offsets[-1] < len(closes):
        offsets.append(closes[offsets[-1]])
    return offsets
