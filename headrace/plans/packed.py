"""The plan that fills each step with the next packed rows. It sees only lengths and weights."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, count, islice

import numpy as np
from numpy.typing import NDArray

from headrace.manifest import Manifest
from headrace.plans.mixing import Mixer
from headrace.plans.plan import Plan, PlanOptions, Row
from headrace.plans.seeds import permutation
from headrace.shards.groups import Group, OpenGroup
from headrace.shards.packing import pack_in_order
from headrace.store import Store


class _SourceRows:
    """One source's rows, by number, through endless epochs. It keeps one group open, and fetches the next."""

    def __init__(self, store: Store, source: int, groups: Sequence[Group], capacity: int, order: PlanOptions):
        self._store, self._source, self._groups = store, source, groups
        self._capacity, self._seed, self._shuffle = capacity, order.seed, order.shuffle
        self._sizes = [group.rows if order.shuffle else group.ordered_rows for group in groups]
        self._last = order.epochs and order.epochs * sum(self._sizes)
        self._first = self._end = 0
        self._open: dict[int, OpenGroup] = {}
        self._fetch_at: int | None = None

    def row(self, number: int) -> Row:
        if not self._first <= number < self._end:
            self._enter(number)
        elif self._fetch_at is not None and number >= self._fetch_at:
            self._fetch_at, following = None, self._find(self._end)[1]
            self._open[following] = self._opened(following)
            self._open[following].fetch()
        row = self._order[number - self._first]
        members = self._members[self._offsets[row] : self._offsets[row + 1]]
        return Row(self._source, self._seed, self._epoch, self._group, members)

    def _find(self, number: int) -> tuple[int, int, int]:
        """A row's epoch and group, and the number of that group's first row."""
        epoch, within = divmod(number, sum(self._sizes))
        order = self._permuted(len(self._groups), epoch, "groups").tolist()
        starts = [0, *accumulate(self._sizes[group] for group in order)]
        place = bisect_right(starts, within) - 1
        return epoch, order[place], number - within + starts[place]

    def _opened(self, number: int) -> OpenGroup:
        return self._open.get(number) or OpenGroup(self._store, self._groups[number])

    def _enter(self, number: int) -> None:
        self._epoch, chosen, self._first = self._find(number)
        self._end = self._first + self._sizes[chosen]
        self._group = group = self._opened(chosen)
        self._open = {chosen: group}
        self._fetch_at = (
            (self._first + self._end) // 2 if self._store.remote and self._end != self._last else None
        )

        self._order = self._permuted(self._sizes[chosen], self._epoch, "rows", chosen).tolist()
        self._members = self._permuted(len(group.lengths), self._epoch, "samples", chosen)
        if not self._shuffle:
            self._offsets = pack_in_order(group.lengths, self._capacity)
        else:
            # Samples of equal length swap slots, so neighbours change and the number of rows does not.
            slots, self._offsets = group.slots
            self._members[slots] = self._members[np.argsort(group.lengths[self._members], kind="stable")]

    def _permuted(self, size: int, *key: object) -> NDArray[np.intp]:
        return permutation(size, self._seed, self._source, *key) if self._shuffle else np.arange(size)


class PackedPlan(Plan):
    """Only the last step can be short."""

    def __init__(self, store: Store, manifest: Manifest, order: PlanOptions) -> None:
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

    def epochs_by_source(self, steps: int) -> dict[int, float]:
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
