"""What every plan offers. Ranks are assigned afterwards, so a plan is the same on any number of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.manifest import Manifest, Split
from headrace.shards import Shard
from headrace.shards.groups import OpenGroup
from headrace.shards.parts import RecordIndex
from headrace.store import Store
from headrace.store.hashing import digest_value

_VERSION = 1


class Row(Struct, frozen=True, eq=False, gc=False):
    """The samples that share one row of a batch. A filler has none."""

    source: int = -1
    seed: int = 0
    epoch: int = 0
    """With a sample's identity, these two decide whatever is drawn when its batch is built."""
    group: OpenGroup | None = None
    members: NDArray[np.intp] | None = None

    @property
    def samples(self) -> list[tuple[Shard, int]]:
        """Each sample's shard and its index there. Reading this opens those shards."""
        return [] if self.group is None or self.members is None else self.group.locate(self.members)

    def index_values(self, name: str) -> list[NDArray[Any]]:
        """Each sample's values in a column that `Kind.select` made. No shard is opened for it."""
        if self.group is None or self.members is None:
            return []
        return [self.group.index_values(name, member) for member in self.members.tolist()]

    @property
    def targets(self) -> int:
        return 0 if self.group is None else sum(self.group.targets[self.members].tolist())


@dataclass(frozen=True)
class PlanOptions:
    split: Split
    rows_per_step: int
    seed: int
    shuffle: bool
    epochs: int | None


class Plan(ABC):
    length: int | None
    """The steps after which every source has made `epochs` passes, or None if there is no end."""

    def __init__(self, store: Store, manifest: Manifest, order: PlanOptions) -> None:
        self.store, self.order, self._entries = store, order, manifest.sources
        self.sources = [n for n, source in enumerate(manifest.sources) if source.groups(order.split)]
        self.groups = [manifest.sources[n].groups(order.split) for n in self.sources]
        self.weights = [manifest.sources[n].weight if order.split == "train" else None for n in self.sources]
        data = (
            self.sources,
            self.groups,
            [manifest.sources[n].tables for n in self.sources],
            manifest.capacity,
        )
        self.fingerprint = digest_value(
            _VERSION, data, self.weights, order.rows_per_step, order.seed, order.shuffle
        )

    @abstractmethod
    def steps(self, start: int, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        """Yields every `stride`th step from `start` on, with its rows."""

    @abstractmethod
    def epochs_by_source(self, steps: int) -> dict[int, float]:
        """By source, the epochs that the first `steps` steps make."""

    def origins(self, step: int) -> list[tuple[str, str]]:
        """The source and the origin of each record that a step has."""
        found, record_index = [], cache(lambda name: self.store.get_value(name, RecordIndex))
        for row in next(self.steps(step))[1]:
            assert row.group is not None
            source, own = self._entries[row.source], row.group.group
            numbers = next(
                each for group, each in source.groups_with_shard_numbers(self.order.split) if group is own
            )
            for place, (shard, index) in zip(
                row.group.shard_of[row.members].tolist(), row.samples, strict=True
            ):
                entry, record = source.shards[numbers[place]], int(shard.column("record")[index])
                found.append((source.name, record_index(entry.record_index).origin(entry.origins, record)))
        return list(dict.fromkeys(found))

    def rows_for_rank(self, rows: Sequence[Row], rank: int, world_size: int) -> list[Row]:
        """One rank's slice of a step, brought up with fillers to the size that all ranks have."""
        each, extra = divmod(self._width(rows), world_size)
        start = rank * each + min(rank, extra)
        mine = rows[start : start + each + (rank < extra)]
        return [*mine, *[Row()] * (each + (extra > 0) - len(mine))]

    def _width(self, rows: Sequence[Row]) -> int:
        return self.order.rows_per_step
