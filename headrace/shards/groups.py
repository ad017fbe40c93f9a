"""Groups: consecutive shards of one source whose samples are packed and shuffled together.

A group is the loader's shuffle window, so its size bounds the loader's memory. Its *index* is an Arrow table
that lists the selected samples, and how they are packed:

- `shard`, `sample`, `length` and `targets` describe each sample, in source order. `shard` is a position in
  `Group.shards`, and `sample` is a row of that shard.
- `slot_length` and `slot_row` describe each *slot*, which is room in a packed row for one sample of exactly
  that length. Each epoch assigns the samples to the slots anew. There are as many slots as samples, so both
  fit in one table.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from headrace.shards.packing import pack, pack_in_order
from headrace.shards.shard import Shard, from_numpy, put_table, to_narrowest_dtype, to_numpy
from headrace.store import Store
from headrace.store.hashing import digest, digest_value

TARGET_GROUP_TOKENS = 1 << 25
"""A group ends with the shard that brings it to this many tokens."""
_MAX_GROUP_SHARDS = 1024
_MAX_CONCURRENT_FETCHES = 8
_CACHE_VERSION = 1
_INDEX_COLUMNS = ("shard", "sample", "length", "targets", "slot_length", "slot_row")


class Group(Struct, frozen=True):
    """A group as the manifest lists it. The field names are hashed into plan fingerprints and cache keys."""

    index: str
    """The name of the group's index in the store."""
    shards: list[str]
    """The names of its shards, in source order."""
    samples: int
    """The number of selected samples."""
    tokens: int
    """The sum of their lengths."""
    targets: int
    """The sum of what they add to the denominator of the loss."""
    rows: int
    """The number of packed rows when shuffling."""
    ordered_rows: int
    """The number of packed rows when the samples keep their source order."""


@dataclass(frozen=True)
class Selection:
    """The samples of one shard that go into one split. Every array has an entry for each of them."""

    shard: str
    """The shard's name in the store."""
    rows: NDArray[Any]
    """The samples' rows in the shard, in ascending order."""
    lengths: NDArray[Any]
    targets: NDArray[Any]
    columns: dict[str, pa.Array] = field(default_factory=dict)
    """The kind's extra columns for the group's index. See `Candidates.columns`."""


class Grouper:
    """Builds the groups of one split of a source. Only the unfinished group's selections are in memory."""

    def __init__(self, store: Store, capacity: int) -> None:
        self._store = store
        self._capacity = capacity
        self._pending: list[Selection] = []
        self._pending_tokens = 0
        self._groups: list[Group] = []

    def add(self, selection: Selection) -> None:
        """Add the next shard's selection, and end the group if it is full."""
        if len(selection.rows):
            self._pending.append(selection)
            self._pending_tokens += int(selection.lengths.sum())
        if self._pending_tokens >= TARGET_GROUP_TOKENS or len(self._pending) == _MAX_GROUP_SHARDS:
            self.finish()

    def finish(self) -> list[Group]:
        """End the unfinished group, and return all groups so far."""
        if self._pending:
            self._groups.append(_build_group(self._store, self._pending, self._capacity))
            self._pending = []
            self._pending_tokens = 0
        return self._groups


def _build_group(store: Store, selections: Sequence[Selection], capacity: int) -> Group:
    """Pack the selected samples and store the group's index, unless the result is cached."""
    key = digest_value("group", _CACHE_VERSION, capacity, [_cache_key_items(s) for s in selections])
    group = store.cache_get(key, Group)
    if group and store.has(group.index):
        return group

    lengths = np.concatenate([s.lengths for s in selections]).astype(np.int64)
    targets = np.concatenate([s.targets for s in selections])
    packed_rows = pack(lengths, capacity)
    columns = {
        "shard": np.repeat(np.arange(len(selections)), [len(s.rows) for s in selections]),
        "sample": np.concatenate([s.rows for s in selections]),
        "length": lengths,
        "targets": targets,
        "slot_length": np.array([length for row in packed_rows for length in row]),
        "slot_row": np.repeat(np.arange(len(packed_rows)), [len(row) for row in packed_rows]),
    }
    table = pa.table({name: from_numpy(to_narrowest_dtype(values)) for name, values in columns.items()})
    for name in selections[0].columns:
        table = table.append_column(name, pa.concat_arrays([s.columns[name] for s in selections]))
    group = Group(
        index=put_table(store, table),
        shards=[s.shard for s in selections],
        samples=len(lengths),
        tokens=int(lengths.sum()),
        targets=int(targets.sum()),
        rows=len(packed_rows),
        ordered_rows=len(pack_in_order(lengths, capacity)) - 1,
    )
    store.cache_put(key, group)
    return group


def _cache_key_items(selection: Selection) -> list[str]:
    """Return the strings that identify a selection. Its lengths follow from its shard and rows."""
    arrays = [selection.rows, selection.targets]
    for column in selection.columns.values():
        arrays += [to_numpy(column.offsets), to_numpy(column.values)]
    return [selection.shard, *selection.columns, *(digest(array.tobytes()) for array in arrays)]


class GroupReader:
    """Reads a group. The index is loaded at once, and each shard is opened on first use.

    Samples are numbered from 0 in source order, and shards by their position in `Group.shards`.
    """

    def __init__(self, store: Store, group: Group) -> None:
        self._store = store
        self.group = group
        self._shards: dict[int, Shard] = {}
        self._downloads: dict[int, Future[Shard]] = {}
        self._index = Shard(store, group.index)
        self.shard_of = self._index.column("shard")
        """The shard of each sample, shape `[samples]`, in ascending order."""
        self.row_of = self._index.column("sample")
        """The row of each sample within its shard, shape `[samples]`."""
        self.lengths = self._index.column("length").astype(np.int64)
        self.targets = self._index.column("targets").astype(np.int64)

    @cached_property
    def slots(self) -> tuple[NDArray[np.intp], list[int]]:
        """The slots' numbers sorted by length, and the `rows + 1` offsets that divide the slots into rows."""
        slot_rows = self._index.column("slot_row")
        offsets = np.searchsorted(slot_rows, np.arange(int(slot_rows[-1]) + 2))
        return np.argsort(self._index.column("slot_length"), kind="stable"), offsets.tolist()

    def column(self, name: str) -> NDArray[Any]:
        """Return a numeric column of the shards, shape `[samples]`. This opens every shard."""
        self.prefetch()
        return np.concatenate([shard.column(name)[rows] for shard, rows in self.iter_shards()])

    def index_values(self, name: str, sample: int) -> NDArray[Any]:
        """Return a sample's values in a column that `Kind.select` added to the index."""
        return self._index.tokens(name, sample)

    def iter_shards(self) -> Iterator[tuple[Shard, NDArray[Any]]]:
        """Yield each shard, with those of its rows that the group selects."""
        num_shards = len(self.group.shards)
        offsets = np.searchsorted(self.shard_of, np.arange(num_shards + 1))
        for number in range(num_shards):
            yield self.shard(number), self.row_of[offsets[number] : offsets[number + 1]]

    def select(self, is_selected: NDArray[np.bool_]) -> Iterator[Selection]:
        """Yield, for each shard, the samples that a mask selects, with the columns that the kind added."""
        table = self._index.table
        added = {name: table[name].chunk(0) for name in table.column_names if name not in _INDEX_COLUMNS}
        offsets = np.searchsorted(self.shard_of, np.arange(len(self.group.shards) + 1)).tolist()
        for shard, (start, end) in zip(self.group.shards, pairwise(offsets), strict=True):
            samples = start + np.flatnonzero(is_selected[start:end])
            columns = {name: values.take(samples) for name, values in added.items()}
            rows, targets = self.row_of[samples].astype(np.intp), self.targets[samples].astype("<u4")
            yield Selection(shard, rows, self.lengths[samples], targets, columns)

    def prefetch(self) -> None:
        """Start to download all shards in the background, if the store is remote and they are not under way.

        Each is opened when it arrives, so that it stays readable even if the local cache evicts it.
        """
        if self._store.is_remote and not self._downloads:
            executor = ThreadPoolExecutor(_MAX_CONCURRENT_FETCHES, "headrace-fetch")
            self._downloads = {
                number: executor.submit(Shard, self._store, name)
                for number, name in enumerate(self.group.shards)
            }
            executor.shutdown(wait=False)

    def shard(self, number: int) -> Shard:
        """Return the shard of that number, and open it on first use."""
        if number not in self._shards:
            download = self._downloads.get(number)
            # A download that is still queued is cancelled and done here, so that it does not wait its turn.
            needs_opening = download is None or download.cancel()
            if needs_opening:
                self._shards[number] = Shard(self._store, self.group.shards[number])
            else:
                self._shards[number] = self._downloads[number].result()
        return self._shards[number]

    def locate(self, samples: NDArray[np.intp]) -> list[tuple[Shard, int]]:
        """Return the shard of each of `samples`, and its row there."""
        self.prefetch()
        locations = zip(self.shard_of[samples].tolist(), self.row_of[samples].tolist(), strict=True)
        return [(self.shard(number), row) for number, row in locations]
