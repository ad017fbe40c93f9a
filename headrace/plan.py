"""The plan: a pure function from (manifest, seed, step) to samples. It sees only lengths and weights."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, count, islice

import numpy as np
from numpy.typing import NDArray

from headrace.digests import digest_value
from headrace.groups import Group, OpenGroup
from headrace.manifest import Manifest, Split
from headrace.mixing import Mixer
from headrace.packing import pack_in_order
from headrace.shards import Shard
from headrace.shuffling import permutation
from headrace.store import Store

_VERSION = 1


@dataclass(frozen=True, slots=True)
class Row:
    """The samples that share one row of a batch. A filler has none."""

    source: int = -1
    epoch: int = 0
    group: OpenGroup | None = None
    members: NDArray[np.intp] | None = None

    @property
    def samples(self) -> list[tuple[Shard, int]]:
        """Each sample's shard and its index there. Reading this opens those shards."""
        return [] if self.group is None or self.members is None else self.group.locate(self.members)

    @property
    def targets(self) -> int:
        return 0 if self.group is None else int(self.group.targets[self.members].sum())


class _SourceRows:
    """One source's rows, by number, through endless epochs. It keeps one group open."""

    def __init__(self, store: Store, source: int, groups: Sequence[Group], capacity: int, seed: int | None):
        self._store, self._source, self._groups = store, source, groups
        self._capacity, self._seed = capacity, seed
        self._sizes = [group.ordered_rows if seed is None else group.rows for group in groups]
        self._first = self._end = 0
        self._open: tuple[int, OpenGroup] | None = None

    def row(self, number: int) -> Row:
        if not self._first <= number < self._end:
            self._enter(number)
        assert self._open is not None
        row = self._order[number - self._first]
        members = self._members[self._offsets[row] : self._offsets[row + 1]]
        return Row(self._source, self._epoch, self._open[1], members)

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
        if self._seed is None:
            self._offsets = pack_in_order(group.lengths, self._capacity)
        else:
            # Samples of equal length swap slots, so neighbours change and the number of rows does not.
            slots, self._offsets = group.slots
            self._members[slots] = self._members[np.argsort(group.lengths[self._members], kind="stable")]

    def _permuted(self, size: int, *key: object) -> NDArray[np.intp]:
        if self._seed is None:
            return np.arange(size)
        return permutation(size, self._seed, self._source, self._epoch, *key)


class Plan:
    """The rows of every step. Ranks are assigned afterwards, so the plan is the same on any number."""

    def __init__(
        self, store: Store, manifest: Manifest, split: Split, rows_per_step: int, seed: int | None
    ) -> None:
        """A `seed` of None keeps source order."""
        self._store, self._capacity, self._seed = store, manifest.capacity, seed
        self.rows_per_step = rows_per_step
        self.sources = [number for number, source in enumerate(manifest.sources) if source.groups(split)]
        self._groups = [manifest.sources[number].groups(split) for number in self.sources]
        self._sizes = [sum(g.ordered_rows if seed is None else g.rows for g in gs) for gs in self._groups]
        weights = [manifest.sources[n].weight if split == "train" else None for n in self.sources]
        self.fingerprint = digest_value(
            _VERSION, self.sources, self._groups, weights, self._capacity, rows_per_step, seed
        )

        self._mixer = None
        if self.sources and (seed is not None or any(weights)):
            # A weight is a share of tokens, so a source whose rows are emptier gets more of them.
            rates = [
                Fraction(str(weight)) * size / sum(g.tokens for g in groups) if weight else Fraction(size)
                for weight, size, groups in zip(weights, self._sizes, self._groups, strict=True)
            ]
            self._mixer = Mixer(rates)

    def rows_in(self, epochs: int) -> int:
        """The number of rows after which every source has made `epochs` passes."""
        if self._mixer is None:
            return epochs * sum(self._sizes)
        return 1 + max(self._mixer.position(n, epochs * size - 1) for n, size in enumerate(self._sizes))

    def passes(self, rows: int) -> dict[int, float]:
        """By source, the epochs that the first `rows` rows make."""
        if self._mixer is None:
            whole, rest = divmod(rows, sum(self._sizes))
            starts = accumulate([0, *self._sizes])
            counts = [whole * size + min(max(rest - next(starts), 0), size) for size in self._sizes]
        else:
            counts = self._mixer.counts(rows)
        return {n: drawn / size for n, drawn, size in zip(self.sources, counts, self._sizes, strict=True)}

    def steps(self, start: int, total_rows: int | None, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        """Yields every `stride`th step from `start` on, with its rows. Only the last step can be short."""
        sources = [
            _SourceRows(self._store, number, groups, self._capacity, self._seed)
            for number, groups in zip(self.sources, self._groups, strict=True)
        ]
        first = start * self.rows_per_step
        draws = self._mixer.draws(first) if self._mixer else self._in_turn(first)
        if total_rows is not None:
            draws = islice(draws, max(total_rows - first, 0))
        for step in count(start):
            drawn = list(islice(draws, self.rows_per_step))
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


def share(rows: Sequence[Row], rows_per_step: int, rank: int, world_size: int) -> list[Row]:
    """One rank's slice of a step, brought up with fillers to the size that all ranks have."""
    each, extra = divmod(rows_per_step, world_size)
    start = rank * each + min(rank, extra)
    mine = rows[start : start + each + (rank < extra)]
    return [*mine, *[Row()] * (each + (extra > 0) - len(mine))]
