"""Interleaves sources by arithmetic, so that any position can be found without replaying those before."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction


class Mixer:
    """Draws from sources at fixed rates.

    Draw k of a source falls due at the time (k + 1/2) / rate, and draws are taken in order of time. Times
    are exact integers, so every machine agrees. With whole rates, each sum(rates) draws hold exactly `rate`
    from each source.
    """

    def __init__(self, rates: Sequence[Fraction]) -> None:
        unit = math.lcm(*(rate.numerator for rate in rates))
        self._periods = [int(unit / rate) for rate in rates]
        self._shares = [rate / sum(rates) for rate in rates]

    def draws(self, start: int) -> Iterator[tuple[int, int]]:
        """Yields (source, its own draw number), endlessly, from position `start` on."""
        # A source is within half a draw of its rate at any time, so this time lies just before `start`.
        time = 2 * max(start - len(self._periods), 0) * self._shares[0] * self._periods[0]
        counts = [math.floor((time / period + 1) / 2) for period in self._periods]
        due = [((2 * count + 1) * self._periods[source], source) for source, count in enumerate(counts)]
        heapq.heapify(due)
        position = sum(counts)
        while True:
            time_due, source = due[0]
            if position >= start:
                yield source, counts[source]
            heapq.heapreplace(due, (time_due + 2 * self._periods[source], source))
            counts[source] += 1
            position += 1

    def position(self, source: int, draw: int) -> int:
        """The position at which `source` makes its draw number `draw`."""
        return sum(self._counts_before(source, draw))

    def length(self, wanted: Sequence[int]) -> int:
        """The number of draws after which each source has made at least its `wanted` draws."""
        return 1 + max(self.position(source, draws - 1) for source, draws in enumerate(wanted))

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` draws each source makes."""
        return self._counts_before(*next(self.draws(positions)))

    def _counts_before(self, source: int, draw: int) -> list[int]:
        time = (2 * draw + 1) * self._periods[source]
        # At equal times, the source that is listed first draws first.
        return [
            ((time if other < source else time - 1) + period) // (2 * period)
            for other, period in enumerate(self._periods)
        ]
