"""The plan that fills each step with the next packed rows. It sees only lengths and weights."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, count, islice

import numpy as np
from numpy.typing import NDArray

from headrace.groups import Group, OpenGroup
from headrace.manifest import Manifest
from headrace.mixing import Mixer
from headrace.packing import pack_in_order
from headrace.plans.plan import Order, Plan, Row
from headrace.shuffling import permutation
from headrace.store import Store


class _SourceRows:
    """One source's rows, by number, through endless epochs. It keeps one group open."""

    def __init__(self, store: Store, source: int, groups: Sequence[Group], capacity: int, order: Order):
        self._store, self._source, self._groups = store, source, groups
        self._capacity, self._seed, self._shuffle = capacity, order.seed, order.shuffle
        self._sizes = [group.rows if order.shuffle else group.ordered_rows for group in groups]
        self._first = self._end = 0
        self._open: tuple[int, OpenGroup] | None = None

    def row(self, number: int) -> Row:
        if not self._first <= number < self._end:
            self._enter(number)
        assert self._open is not None
        row = self._order[number - self._first]
        members = self._members[self._offsets[row] : self._offsets[row + 1]]
        return Row(self._source, self._seed, self._epoch, self._open[1], members)

    def _enter(self, number: int) -> None:
        self._epoch, within = divmod(number, sum(self._sizes))
        order = self._permuted(len(self._groups), "groups").tolist()
        starts = [0, *accumulate(self._sizes[group] for group in order)]
        place = bisect_right(starts, within) - 1
        chosen = order[place]
        self._first = number - within + starts[place]
        self._end = self._first + self._sizes[chosen]
        if self._open is None or self._open[0] != chosen:
            self._open = chosen, OpenGroup(self._store, self._groups[chosen])
        group = self._open[1]

        self._order = self._permuted(self._sizes[chosen], "rows", chosen).tolist()
        self._members = self._permuted(len(group.lengths), "samples", chosen)
        if not self._shuffle:
            self._offsets = pack_in_order(group.lengths, self._capacity)
        else:
            # Samples of equal length swap slots, so neighbours change and the number of rows does not.
            slots, self._offsets = group.slots
            self._members[slots] = self._members[np.argsort(group.lengths[self._members], kind="stable")]

    def _permuted(self, size: int, *key: object) -> NDArray[np.intp]:
        if not self._shuffle:
            return np.arange(size)
        return permutation(size, self._seed, self._source, self._epoch, *key)


class PackedPlan(Plan):
    """Only the last step can be short."""

    def __init__(self, store: Store, manifest: Manifest, order: Order) -> None:
        super().__init__(store, manifest, order)
        self._capacity = manifest.capacity
        self._sizes = [sum(g.rows if order.shuffle else g.ordered_rows for g in gs) for gs in self.groups]
        self._mixer = None
        if self.sources and (order.shuffle or any(self.weights)):
            # A weight is a share of tokens, so a source whose rows are emptier gets more of them.
            rates = [
                Fraction(str(weight)) * size / sum(g.tokens for g in groups) if weight else Fraction(size)
                for weight, size, groups in zip(self.weights, self._sizes, self.groups, strict=True)
            ]
            self._mixer = Mixer(rates)

        self._rows = self.length = None
        if order.epochs is not None:
            wanted = [order.epochs * size for size in self._sizes]
            self._rows = self._mixer.length(wanted) if self._mixer else sum(wanted)
            self.length = -(-self._rows // order.rows_per_step)

    def passes(self, steps: int) -> dict[int, float]:
        rows = steps * self.order.rows_per_step
        rows = min(rows, self._rows or rows)
        if self._mixer is None:
            whole, rest = divmod(rows, sum(self._sizes))
            starts = accumulate([0, *self._sizes])
            counts = [whole * size + min(max(rest - next(starts), 0), size) for size in self._sizes]
        else:
            counts = self._mixer.counts(rows)
        return {n: drawn / size for n, drawn, size in zip(self.sources, counts, self._sizes, strict=True)}

    def steps(self, start: int, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        sources = [
            _SourceRows(self.store, number, groups, self._capacity, self.order)
            for number, groups in zip(self.sources, self.groups, strict=True)
        ]
        first = start * self.order.rows_per_step
        draws = self._mixer.draws(first) if self._mixer else self._in_turn(first)
        if self._rows is not None:
            draws = islice(draws, max(self._rows - first, 0))
        for step in count(start):
            drawn = list(islice(draws, self.order.rows_per_step))
            if not drawn:
                return
            if (step - start) % stride == 0:
                yield step, [sources[source].row(number) for source, number in drawn]

    def _in_turn(self, start: int) -> Iterator[tuple[int, int]]:
        starts = [0, *accumulate(self._sizes)]
        for position in count(start):
            epoch, within = divmod(position, starts[-1])
            source = bisect_right(starts, within) - 1
            yield source, epoch * self._sizes[source] + within - starts[source]
