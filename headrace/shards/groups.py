"""Groups: runs of a source's shards that are packed and shuffled together.

A group's size bounds the loader's memory. Its index lists the selected samples and their packing.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from headrace.shards.packing import pack, pack_in_order
from headrace.shards.shard import Shard, from_numpy, put_table, to_narrowest_dtype, to_numpy
from headrace.store import Store
from headrace.store.hashing import digest, digest_value

GROUP_TOKENS = 1 << 25
_GROUP_SHARDS = 1024
_VERSION = 1
_FETCHES_AT_ONCE = 8


class Group(Struct, frozen=True):
    index: str
    shards: list[str]
    samples: int
    tokens: int
    targets: int
    rows: int
    ordered_rows: int


@dataclass(frozen=True)
class Selection:
    """The chosen samples of one shard."""

    shard: str
    rows: NDArray[Any]
    lengths: NDArray[Any]
    targets: NDArray[Any]
    columns: dict[str, pa.Array] = field(default_factory=dict)


class Grouper:
    """Takes a source's selections in order, and holds one group's at a time."""

    def __init__(self, store: Store, capacity: int) -> None:
        self._store, self._capacity, self._tokens = store, capacity, 0
        self._run: list[Selection] = []
        self._groups: list[Group] = []

    def add(self, selection: Selection) -> None:
        if len(selection.rows):
            self._run.append(selection)
            self._tokens += int(selection.lengths.sum())
        if self._tokens >= GROUP_TOKENS or len(self._run) == _GROUP_SHARDS:
            self.finish()

    def finish(self) -> list[Group]:
        if self._run:
            self._groups.append(_build(self._store, self._run, self._capacity))
            self._run, self._tokens = [], 0
        return self._groups


def _build(store: Store, run: Sequence[Selection], capacity: int) -> Group:
    key = digest_value("group", _VERSION, capacity, [_content(s) for s in run])
    group = store.cache_get(key, Group)
    if group and store.has(group.index):
        return group

    lengths = np.concatenate([s.lengths for s in run]).astype(np.int64)
    targets = np.concatenate([s.targets for s in run])
    rows = pack(lengths, capacity)
    # The rows' slots, joined, are as many as the samples, so they fit in the same table.
    columns = {
        "shard": np.repeat(np.arange(len(run)), [len(s.rows) for s in run]),
        "sample": np.concatenate([s.rows for s in run]),
        "length": lengths,
        "targets": targets,
        "slot_length": np.array([length for row in rows for length in row]),
        "slot_row": np.repeat(np.arange(len(rows)), [len(row) for row in rows]),
    }
    table = pa.table({name: from_numpy(to_narrowest_dtype(values)) for name, values in columns.items()})
    for name in run[0].columns:
        table = table.append_column(name, pa.concat_arrays([s.columns[name] for s in run]))
    group = Group(
        index=put_table(store, table),
        shards=[s.shard for s in run],
        samples=len(lengths),
        tokens=int(lengths.sum()),
        targets=int(targets.sum()),
        rows=len(rows),
        ordered_rows=len(pack_in_order(lengths, capacity)) - 1,
    )
    store.cache_put(key, group)
    return group


def _content(selection: Selection) -> list[str]:
    arrays = [selection.rows, selection.targets]
    for column in selection.columns.values():
        arrays += [to_numpy(column.offsets), to_numpy(column.values)]
    return [selection.shard, *selection.columns, *(digest(each.tobytes()) for each in arrays)]


class OpenGroup:
    """A group's index in memory. Samples are numbered in source order, and shards open on first use."""

    def __init__(self, store: Store, group: Group) -> None:
        self._store = store
        self.group, self._names = group, group.shards
        self._shards: dict[int, Shard] = {}
        self._arriving: dict[int, Future[Shard]] = {}
        self._index = Shard(store, group.index)
        self.shard_of = self._index.column("shard")
        self.row_of = self._index.column("sample")
        self.lengths = self._index.column("length").astype(np.int64)
        self.targets = self._index.column("targets").astype(np.int64)

    @cached_property
    def slots(self) -> tuple[NDArray[np.intp], list[int]]:
        """The packed rows' slots in order of length, and the n + 1 offsets between the rows."""
        rows = self._index.column("slot_row")
        offsets = np.searchsorted(rows, np.arange(int(rows[-1]) + 2))
        return np.argsort(self._index.column("slot_length"), kind="stable"), offsets.tolist()

    def column(self, name: str) -> NDArray[Any]:
        """A numeric column of the shards, for the group's samples. Reading it opens every shard."""
        self.fetch()
        return np.concatenate([shard.column(name)[rows] for shard, rows in self.by_shard()])

    def index_values(self, name: str, sample: int) -> NDArray[Any]:
        """A sample's values in a column that its kind gave the index."""
        return self._index.tokens(name, sample)

    def by_shard(self) -> Iterator[tuple[Shard, NDArray[Any]]]:
        """Each shard, with its rows that are in the group."""
        bounds = np.searchsorted(self.shard_of, np.arange(len(self._names) + 1))
        for number in range(len(self._names)):
            yield self.shard(number), self.row_of[bounds[number] : bounds[number + 1]]

    def fetch(self) -> None:
        """Starts to bring the shards from a remote store. Once open, a shard does not depend on the cache."""
        if self._store.remote and not self._arriving:
            threads = ThreadPoolExecutor(_FETCHES_AT_ONCE, "headrace-fetch")
            self._arriving = {
                n: threads.submit(Shard, self._store, name) for n, name in enumerate(self._names)
            }
            threads.shutdown(wait=False)

    def shard(self, number: int) -> Shard:
        if number not in self._shards:
            arriving = self._arriving.get(number)
            if arriving is None or arriving.cancel():  # one that is needed now does not wait its turn
                self._shards[number] = Shard(self._store, self._names[number])
            else:
                self._shards[number] = arriving.result()
        return self._shards[number]

    def locate(self, samples: NDArray[np.intp]) -> list[tuple[Shard, int]]:
        self.fetch()
        places = zip(self.shard_of[samples].tolist(), self.row_of[samples].tolist(), strict=True)
        return [(self.shard(number), row) for number, row in places]
