"""`Plan`, which says what samples each training step has, and `Row`, in which it names them."""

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
from headrace.shards.groups import GroupReader
from headrace.shards.parts import RecordIndex
from headrace.store import Store
from headrace.store.hashing import digest_value

_FINGERPRINT_VERSION = 1


class Row(Struct, frozen=True, eq=False, gc=False):
    """The samples that are packed into one row of a batch. A kind's collator and `show` receive rows.

    All of them come from one source, and their lengths sum to at most `Kind.capacity`. A row only refers to
    its samples, and no shard is opened until `samples` is read.

    A *filler* is a row without samples, which pads a rank's batch to the size that all ranks have. It must
    add nothing to the loss.

    `source`, `seed`, `epoch`, `samples` and `targets` are stable for plugins. The constructor and the other
    members may change.
    """

    source: int = -1
    """The position of the samples' source in `Manifest.sources`, or -1 for a filler."""
    seed: int = 0
    """The loader's seed. A collator that draws random numbers should derive them from `seed`, `epoch` and
    the sample's content, so that a batch is the same after a resume and on any number of ranks."""
    epoch: int = 0
    """Which pass over its source the row belongs to, from 0."""
    group: GroupReader | None = None
    """The group that holds the samples, or None for a filler."""
    sample_indices: NDArray[np.intp] | None = None
    """The samples' numbers within `group`, or None for a filler."""

    @property
    def samples(self) -> list[tuple[Shard, int]]:
        """Each sample's shard and its index there, in packing order. Reading this opens those shards."""
        return (
            []
            if self.group is None or self.sample_indices is None
            else self.group.locate(self.sample_indices)
        )

    def index_values(self, name: str) -> list[NDArray[Any]]:
        """Return each sample's values in a column that `Kind.select` added. This opens no shard."""
        if self.group is None or self.sample_indices is None:
            return []
        return [self.group.index_values(name, member) for member in self.sample_indices.tolist()]

    @property
    def targets(self) -> int:
        """What the row adds to the denominator of the loss, such as its number of trained tokens.

        Reading this opens no shard, so it is cheap for the rows of other ranks too.
        """
        return 0 if self.group is None else sum(self.group.targets[self.sample_indices].tolist())


@dataclass(frozen=True)
class PlanOptions:
    """All that decides a plan, besides the manifest. `headrace.load` describes the fields."""

    split: Split
    rows_per_step: int
    seed: int
    shuffle: bool
    epochs: int | None


class Plan(ABC):
    """The global batches of one split of a manifest: for each step, the rows of all ranks together.

    A plan has no position, and finds any step without replaying the earlier ones. Rows are assigned to ranks
    only afterwards, by `rows_for_rank`, so the plan is the same for every world size.
    """

    num_steps: int | None
    """The number of steps after which every source has made `epochs` passes, or None if there is no end."""

    def __init__(self, store: Store, manifest: Manifest, options: PlanOptions) -> None:
        self.store = store
        self.options = options
        self._manifest_sources = manifest.sources
        self.sources = [n for n, source in enumerate(manifest.sources) if source.groups(options.split)]
        """The positions in the manifest of the sources that have samples in this split."""
        entries = [manifest.sources[n] for n in self.sources]
        self.groups = [entry.groups(options.split) for entry in entries]
        """The groups of each of `sources`."""
        self.weights = [entry.weight if options.split == "train" else None for entry in entries]
        """The mixing weight of each of `sources`. Held-out data is never weighted."""
        data = (self.sources, self.groups, [entry.tables for entry in entries], manifest.capacity)
        self.fingerprint = digest_value(
            _FINGERPRINT_VERSION, data, self.weights, options.rows_per_step, options.seed, options.shuffle
        )
        """A digest of the data and its order. It leaves out `epochs`, so that a run can be extended."""

    @abstractmethod
    def steps(self, start: int, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        """Yield the number and the rows of the steps `start`, `start + stride` and so on."""

    @abstractmethod
    def epochs_by_source(self, steps: int) -> dict[int, float]:
        """Return how many passes the first `steps` steps make over each source, by its manifest position."""

    def origins(self, step: int) -> list[tuple[str, str]]:
        """Return the source's name and the origin of each distinct record that a step trains on."""
        load_record_index = cache(lambda name: self.store.get_value(name, RecordIndex))
        origins = []
        _, rows = next(self.steps(step))
        for row in rows:
            assert row.group is not None
            source = self._manifest_sources[row.source]
            numbers_in_source = next(
                numbers
                for group, numbers in source.groups_with_shard_numbers(self.options.split)
                if group is row.group.group
            )
            numbers_in_group = row.group.shard_of[row.sample_indices].tolist()
            for number, (shard, index) in zip(numbers_in_group, row.samples, strict=True):
                entry = source.shards[numbers_in_source[number]]
                record = int(shard.column("record")[index])
                record_index = load_record_index(entry.record_index)
                origins.append((source.name, record_index.origin(entry.origins, record)))
        return list(dict.fromkeys(origins))

    def rows_for_rank(self, rows: Sequence[Row], rank: int, world_size: int) -> list[Row]:
        """Return one rank's contiguous slice of a step, padded with fillers to the size that all ranks have.

        If the rows do not divide evenly, the first ranks take one more each.
        """
        rows_per_rank, remainder = divmod(self._global_batch_size(rows), world_size)
        start = rank * rows_per_rank + min(rank, remainder)
        local_rows = rows[start : start + rows_per_rank + (1 if rank < remainder else 0)]
        local_batch_size = rows_per_rank + (1 if remainder else 0)
        return [*local_rows, *[Row()] * (local_batch_size - len(local_rows))]

    def _global_batch_size(self, rows: Sequence[Row]) -> int:
        """Return the number of rows to divide among the ranks. A short step is padded up to it."""
        return self.options.rows_per_step
