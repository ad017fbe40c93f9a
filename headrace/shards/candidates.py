"""The records and rows of one part, while `select` decides their fate."""

from collections import Counter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import Drop
from headrace.shards.groups import Selection
from headrace.shards.parts import DropEntry, Part, RecordIndex, RowIndex
from headrace.shards.shard import Shard
from headrace.store import Store


class Candidates:
    def __init__(self, store: Store, part: Part, share: float) -> None:
        """`share` is that of the records to hold out."""
        self._store, self.part = store, part
        self.record_index = store.get_value(part.record_index, RecordIndex)
        rows = store.get_value(part.rows, RowIndex)
        self.records, self._lengths, self.targets = (
            np.frombuffer(column, "<u4").copy() for column in (rows.record, rows.length, rows.targets)
        )
        """For each row, its record and its share of the denominator, which a kind may lower."""
        self.columns: dict[str, pa.Array] = {}
        """A kind's lists of numbers, one for each row. `Row.listed` reads them from the group's index."""
        self.held = self.record_index.held_out(share)
        self.alive = np.zeros(len(self.record_index.lines), bool)
        self.alive[self.records] = True
        self._usable = np.ones(len(self.records), bool)

        # A record is kept while any of its samples is. What it lost on the way is noted.
        self.notes = Counter(part.notes)
        self.dropped: dict[int, DropEntry] = {}
        self._account([drop for name in part.drops for drop in store.get_value(name, list[DropEntry])])

    def open_shard(self) -> Shard:
        return Shard(self._store, self.part.data)

    def origin(self, record: int) -> str:
        return self.record_index.origin(self.part.origins, record)

    def drop_record(self, record: int, why: Drop) -> None:
        self.alive[record] = False
        self._account([DropEntry(record, why.reason, why.detail, False)])

    def drop_rows(self, rows: dict[int, Drop]) -> None:
        """A record goes with its last row."""
        self._usable[list(rows)] = False
        records = self.records[list(rows)].tolist()
        drops = [DropEntry(n, w.reason, w.detail, False) for n, w in zip(records, rows.values(), strict=True)]
        self.alive &= np.bincount(self.records[self._usable], minlength=len(self.alive)) > 0
        self._account(drops)

    def selection(self, records: NDArray[np.bool_]) -> Selection:
        rows = np.flatnonzero(records[self.records] & self._usable)
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        return Selection(self.part.data, rows, self._lengths[rows], self.targets[rows], columns)

    def _account(self, drops: list[DropEntry]) -> None:
        for drop in drops:
            if self.alive[drop.record]:
                self.notes[f"samples left out of kept records: {drop.reason}"] += 1
            else:
                self.dropped.setdefault(drop.record, drop)
