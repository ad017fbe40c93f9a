"""`Candidates`: the records and samples of one tokenized part, while the `select` step filters them."""

from collections import Counter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import Drop
from headrace.shards.groups import Selection
from headrace.shards.parts import DropEntry, Part, RecordIndex, RowIndex
from headrace.shards.shard import Shard
from headrace.shards.topics import Holdout, Topics
from headrace.store import Store


class Candidates:
    """Tracks which records and rows of one part are still selected. The shard itself is never rewritten.

    A *row* is a row of the part's shard, which is one sample. A record has any number of rows, and is kept
    while it has one. Rows that a kept record loses are counted in `notes`, and not as drops.
    """

    def __init__(self, store: Store, part: Part, holdout: Holdout) -> None:
        self._store = store
        self.part = part
        self.record_index = store.get_value(part.record_index, RecordIndex)
        self.topics = Topics.load(store, part.topics, self.record_index)
        row_index = store.get_value(part.rows, RowIndex)

        self.records = np.frombuffer(row_index.record, "<u4").copy()
        """The record that each row came from, shape `[rows]`."""
        self.targets = np.frombuffer(row_index.targets, "<u4").copy()
        """What each row adds to the denominator of the loss, shape `[rows]`. A kind may lower it."""
        self.columns: dict[str, pa.Array] = {}
        """Columns that a kind adds, with a list of numbers for each row. `Row.index_values` reads them."""
        self._lengths = np.frombuffer(row_index.length, "<u4").copy()
        self._is_row_kept = np.ones(len(self.records), bool)

        self.is_held_out = self.topics.held_out_mask(self.record_index, holdout)
        """Whether each record belongs to the held-out split, shape `[records]`."""
        self.is_validation = self.topics.validation_mask(self.record_index, holdout)
        """Whether each record belongs to the validation split, shape `[records]`."""
        self.is_kept = np.zeros(len(self.record_index.lines), bool)
        """Whether each record is still kept, in either split, shape `[records]`."""
        self.is_kept[self.records] = True

        self.notes = Counter(part.notes)
        self.dropped: dict[int, DropEntry] = {}
        """By record, why it was dropped. If there were several reasons, the first counts."""
        self._count_drops([drop for name in part.drops for drop in store.get_value(name, list[DropEntry])])

    def open_shard(self) -> Shard:
        """Open the part's shard, which a remote store may have to download."""
        return Shard(self._store, self.part.data)

    def origin(self, record: int) -> str:
        """Return where a record came from, such as `data.jsonl:12`."""
        return self.record_index.origin(self.part.origins, record)

    def hold_out_validation(self) -> "Candidates":
        """Count the validation records as held out from now on. Deduplication has treated them as trained."""
        self.is_held_out = self.is_held_out | self.is_validation
        return self

    def drop_record(self, record: int, drop: Drop) -> None:
        """Drop a record with all of its rows."""
        self.is_kept[record] = False
        self._count_drops([DropEntry(record, drop.reason, drop.detail, False)])

    def drop_rows(self, drops: dict[int, Drop]) -> None:
        """Drop the rows that are the keys of `drops`, and any record that is left without a row."""
        self._is_row_kept[list(drops)] = False
        records = self.records[list(drops)].tolist()
        entries = [
            DropEntry(record, drop.reason, drop.detail, False)
            for record, drop in zip(records, drops.values(), strict=True)
        ]
        self.is_kept &= np.bincount(self.records[self._is_row_kept], minlength=len(self.is_kept)) > 0
        self._count_drops(entries)

    def select_rows(self, record_mask: NDArray[np.bool_]) -> Selection:
        """Return the remaining rows of the records that `record_mask`, shape `[records]`, picks."""
        rows = np.flatnonzero(record_mask[self.records] & self._is_row_kept)
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        return Selection(self.part.data, rows, self._lengths[rows], self.targets[rows], columns)

    def _count_drops(self, drops: list[DropEntry]) -> None:
        """Count each drop as a note if its record is still kept, and otherwise as that record's drop."""
        for drop in drops:
            if self.is_kept[drop.record]:
                self.notes[f"samples left out of kept records: {drop.reason}"] += 1
            else:
                self.dropped.setdefault(drop.record, drop)
