"""Deterministic weighted interleaving of sources, which can start at any position without a replay."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count, repeat


class Mixer:
    """Merges endless sources into one sequence of draws, in proportion to their rates.

    Draw k of a source is due at the time (k + 1/2) / rate, and draws are taken in order of time, as in the
    Sainte-Laguë method of apportionment. On a tie, the source that is listed first draws first. With integer
    rates, each block of `sum(rates)` draws holds exactly `rate` draws of each source.

    A *position* counts the draws of all sources together, from 0. Times are scaled to the exact integers
    (2k + 1) * period, so every machine agrees on the order.
    """

    def __init__(self, rates: Sequence[Fraction]) -> None:
        time_scale = math.lcm(*(rate.numerator for rate in rates))
        self._periods = [int(time_scale / rate) for rate in rates]
        self._fractions = [rate / sum(rates) for rate in rates]

    def draws(self, start: int) -> Iterator[tuple[int, int]]:
        """Yield each draw from position `start` on, endlessly, as (source, number within that source)."""
        if len(self._periods) == 1:
            return zip(repeat(0), count(start))
        return self._merge(start)

    def _merge(self, start: int) -> Iterator[tuple[int, int]]:
        # A source is always within half a draw of its rate, so this time lies shortly before `start`.
        time = 2 * max(start - len(self._periods), 0) * self._fractions[0] * self._periods[0]
        counts = [math.floor((time / period + 1) / 2) for period in self._periods]
        heap = [((2 * drawn + 1) * self._periods[source], source) for source, drawn in enumerate(counts)]
        heapq.heapify(heap)
        position = sum(counts)
        while True:
            due_time, source = heap[0]
            if position >= start:
                yield source, counts[source]
            heapq.heapreplace(heap, (due_time + 2 * self._periods[source], source))
            counts[source] += 1
            position += 1

    def position(self, source: int, draw: int) -> int:
        """Return the position at which `source` makes its draw number `draw`."""
        return sum(self._counts_before(source, draw))

    def length(self, min_draws: Sequence[int]) -> int:
        """Return the number of draws after which every source has made at least its `min_draws`."""
        return 1 + max(self.position(source, draws - 1) for source, draws in enumerate(min_draws))

    def counts(self, num_draws: int) -> list[int]:
        """Return how many of the first `num_draws` draws each source makes."""
        return self._counts_before(*next(self.draws(num_draws)))

    def _counts_before(self, source: int, draw: int) -> list[int]:
        """Return how many draws each source has made before `source` makes its draw number `draw`."""
        time = (2 * draw + 1) * self._periods[source]
        # A draw that is due at the same time counts only if its source is listed earlier.
        return [
            ((time if other < source else time - 1) + period) // (2 * period)
            for other, period in enumerate(self._periods)
        ]
