"""The plan that fills each step with the next `rows_per_step` packed rows. It reads only lengths and weights.

Each source is an endless sequence of rows. In every epoch it is shuffled at three levels:

1. The source's groups are permuted, and are read one after another, which bounds the memory.
2. The packed rows of each group are permuted.
3. Samples of equal length swap slots. So a sample gets new neighbours, and the number of rows stays the same.

Since that number is fixed, a row's epoch and group follow from its number by arithmetic. A `Mixer`
interleaves the sources. Without shuffling, samples are packed in source order, and sources that have no
weights are read one after another.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.manifest import Manifest
from headrace.plans.mixing import Mixer
from headrace.plans.plan import Plan, PlanOptions, Row
from headrace.plans.seeds import permutation
from headrace.shards.groups import Group, GroupReader
from headrace.shards.packing import pack_in_order
from headrace.shards.shard import to_narrowest_dtype
from headrace.store import Store


class _GroupVisit(NamedTuple):
    """One group's turn within one epoch of its source."""

    epoch: int
    group_index: int
    first_row: int
    """The number of its first row, counted through all epochs."""


class _RowStream:
    """Random access to one source's rows, which are numbered through endless epochs.

    One group is open at a time. From a remote store, the next is prefetched halfway through it.
    """

    def __init__(
        self, store: Store, source: int, groups: Sequence[Group], capacity: int, options: PlanOptions
    ) -> None:
        self._store = store
        self._source = source
        self._groups = groups
        self._capacity = capacity
        self._seed = options.seed
        self._shuffle = options.shuffle
        self._rows_per_group = [_count_rows(group, options) for group in groups]
        self._total_rows = options.epochs and options.epochs * sum(self._rows_per_group)
        # The current group has the rows from `_first_row` up to, but not including, `_end_row`.
        self._first_row = 0
        self._end_row = 0
        self._open_groups: dict[int, GroupReader] = {}
        self._prefetch_row: int | None = None

    def row(self, number: int) -> Row:
        """Return the row of that number. This is fast while the numbers stay within one group."""
        if not self._first_row <= number < self._end_row:
            self._enter_group(number)
        elif self._prefetch_row is not None and number >= self._prefetch_row:
            self._prefetch_next_group()
        packed_row = self._row_order[number - self._first_row]
        members = self._slot_samples[self._row_offsets[packed_row] : self._row_offsets[packed_row + 1]]
        return Row(self._source, self._seed, self._epoch, self._group, members)

    def _locate(self, number: int) -> _GroupVisit:
        """Return the epoch and the group that a row falls in."""
        epoch, row_in_epoch = divmod(number, sum(self._rows_per_group))
        group_order = self._permute(len(self._groups), epoch, "groups").tolist()
        starts = [0, *accumulate(self._rows_per_group[index] for index in group_order)]
        position = bisect_right(starts, row_in_epoch) - 1
        return _GroupVisit(epoch, group_order[position], number - row_in_epoch + starts[position])

    def _open_group(self, index: int) -> GroupReader:
        return self._open_groups.get(index) or GroupReader(self._store, self._groups[index])

    def _prefetch_next_group(self) -> None:
        self._prefetch_row = None
        index = self._locate(self._end_row).group_index
        self._open_groups[index] = self._open_group(index)
        self._open_groups[index].prefetch()

    def _enter_group(self, number: int) -> None:
        """Make the group of that row the current one, and shuffle it for the row's epoch."""
        self._epoch, index, self._first_row = self._locate(number)
        self._end_row = self._first_row + self._rows_per_group[index]
        self._group = group = self._open_group(index)
        self._open_groups = {index: group}
        needs_prefetch = self._store.is_remote and self._end_row != self._total_rows
        self._prefetch_row = (self._first_row + self._end_row) // 2 if needs_prefetch else None

        self._row_order = self._permute(self._rows_per_group[index], self._epoch, "rows", index).tolist()
        samples = self._permute(len(group.lengths), self._epoch, "samples", index)
        if self._shuffle:
            # With slots and samples both sorted by length, the nth sample fits the nth slot. The sort is
            # stable, so samples of equal length stay in their shuffled order.
            slots_by_length, self._row_offsets = group.slots
            lengths = to_narrowest_dtype(group.lengths)[samples]  # 16 bits are sorted by radix
            samples[slots_by_length] = samples[np.argsort(lengths, kind="stable")]
        else:
            self._row_offsets = pack_in_order(group.lengths, self._capacity)
        self._slot_samples = samples

    def _permute(self, size: int, *key: object) -> NDArray[np.intp]:
        """Return this source's permutation for `key`, or the identity if shuffling is off."""
        return permutation(size, self._seed, self._source, *key) if self._shuffle else np.arange(size)


class PackedPlan(Plan):
    """A plan whose steps have `rows_per_step` packed rows each. Only the last step can be short."""

    def __init__(self, store: Store, manifest: Manifest, options: PlanOptions) -> None:
        super().__init__(store, manifest, options)
        self._capacity = manifest.capacity
        self._rows_per_epoch = [sum(_count_rows(g, options) for g in groups) for groups in self.groups]
        self._mixer = None
        if self.sources and (options.shuffle or any(self.weights)):
            # A weight is a fraction of the tokens, so a source whose rows have more padding gets more rows.
            rates = [
                Fraction(str(weight)) * rows / sum(g.tokens for g in groups) if weight else Fraction(rows)
                for weight, rows, groups in zip(self.weights, self._rows_per_epoch, self.groups, strict=True)
            ]
            self._mixer = Mixer(rates)

        self._total_rows = None
        self.num_steps = None
        if options.epochs is not None:
            min_rows = [options.epochs * rows for rows in self._rows_per_epoch]
            self._total_rows = self._mixer.length(min_rows) if self._mixer else sum(min_rows)
            self.num_steps = -(-self._total_rows // options.rows_per_step)  # rounded up

    def epochs_by_source(self, steps: int) -> dict[int, float]:
        rows = steps * self.options.rows_per_step
        rows = min(rows, self._total_rows or rows)
        sizes = self._rows_per_epoch
        if self._mixer is None:
            full_epochs, remainder = divmod(rows, sum(sizes))
            counts = [
                full_epochs * size + min(max(remainder - start, 0), size)
                for start, size in zip(accumulate([0, *sizes]), sizes, strict=False)
            ]
        else:
            counts = self._mixer.counts(rows)
        return {source: n / size for source, n, size in zip(self.sources, counts, sizes, strict=True)}

    def steps(self, start: int, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        streams = [
            _RowStream(self.store, source, groups, self._capacity, self.options)
            for source, groups in zip(self.sources, self.groups, strict=True)
        ]
        first_row = start * self.options.rows_per_step
        draws = self._mixer.draws(first_row) if self._mixer else self._draw_sequentially(first_row)
        if self._total_rows is not None:
            draws = islice(draws, max(self._total_rows - first_row, 0))
        for step in count(start):
            step_draws = list(islice(draws, self.options.rows_per_step))
            if not step_draws:
                return
            if (step - start) % stride == 0:
                yield step, [streams[stream].row(number) for stream, number in step_draws]

    def _draw_sequentially(self, start: int) -> Iterator[tuple[int, int]]:
        """Yield draws as `Mixer.draws` does, but finish one source's epoch before starting the next's."""
        starts = [0, *accumulate(self._rows_per_epoch)]
        for position in count(start):
            epoch, row_in_epoch = divmod(position, starts[-1])
            source = bisect_right(starts, row_in_epoch) - 1
            yield source, epoch * self._rows_per_epoch[source] + row_in_epoch - starts[source]


def _count_rows(group: Group, options: PlanOptions) -> int:
    """Return the number of packed rows that a group has in each epoch."""
    return group.rows if options.shuffle else group.ordered_rows
