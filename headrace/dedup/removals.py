"""Holds the result of a deduplication pass in bounded memory: which records to drop, and for which others."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.errors import Drop
from headrace.shards.candidates import Candidates
from headrace.shards.parts import Part, RecordIndex
from headrace.store.spill import NUM_PARTITIONS, Rows, Spill

LOCATION = np.dtype([(name, "<u4") for name in ("part", "record", "piece", "line")])
"""Where a record is. Parts are numbered across all sources, and `piece` and `line` give its origin."""

_MATCH_ROW = np.dtype([("dropped", LOCATION), ("original", LOCATION)])

NumberedParts = Iterable[tuple[int, Candidates]]
"""The input of a pass: parts, each with its number among the parts of all sources."""

Matches = Iterable[tuple[Rows, Rows]]
"""The output of a pass, in chunks of two `LOCATION` arrays: records to drop, and the record each matched."""


def locate_records(part_number: int, record_index: RecordIndex) -> Rows:
    """Return the `LOCATION` of every record of a part, shape `[records]`."""
    locations = np.empty(len(record_index.lines), LOCATION)
    locations["part"] = part_number
    locations["record"] = np.arange(len(locations))
    locations["piece"] = record_index.pieces
    locations["line"] = record_index.lines
    return locations


class Removals:
    """The matches of one pass, partitioned by the part of the dropped record and spilled to `scratch`.

    Each drop gets `reason`. Its detail is `relation` followed by the origin of the matched record, as in
    "same as data.jsonl:12".
    """

    def __init__(
        self, scratch: Path, parts: Sequence[Part], matches: Matches, reason: str, relation: str
    ) -> None:
        self._parts = parts
        self._reason = reason
        self._relation = relation
        self._matches = Spill(
            scratch, _MATCH_ROW, lambda rows: self._partition_of(rows["dropped"]["part"].astype(np.int64))
        )
        self._loaded: tuple[int, Rows] | None = None
        """The number and the rows of the partition that was read last."""
        for dropped, originals in matches:
            rows = np.empty(len(dropped), _MATCH_ROW)
            rows["dropped"], rows["original"] = dropped, originals
            self._matches.add(rows)

    def apply(self, part_number: int, part: Candidates) -> None:
        """Drop the matched records from a part."""
        partition = self._partition_of(part_number)
        if self._loaded is None or self._loaded[0] != partition:
            self._loaded = partition, self._matches.partition(partition)
        rows = self._loaded[1]
        matches = rows[rows["dropped"]["part"] == part_number].tolist()
        for (_, record, _, _), (original_part, _, piece, line) in matches:
            origin = self._parts[original_part].origins[piece].at(line)
            part.drop_record(record, Drop(self._reason, f"{self._relation} {origin}"))

    def close(self) -> None:
        self._matches.close()

    def _partition_of(self, part_number: Any) -> Any:
        """Map a part's number, or an array of them, to a partition. Neighbouring parts share one."""
        return part_number * NUM_PARTITIONS // max(len(self._parts), 1)
