"""Records that go because of another record, in bounded memory."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import Drop
from headrace.shards.candidates import Candidates
from headrace.shards.parts import Part, RecordIndex
from headrace.store.spill import PARTITIONS, Rows, Spill

PLACE = np.dtype([(name, "<u4") for name in ("part", "record", "piece", "line")])
"""A record. A part is named by its place among those of all sources."""

_PAIR = np.dtype([("goes", PLACE), ("for", PLACE)])

Numbered = Iterable[tuple[int, Candidates]]
Pairs = Iterable[tuple[Rows, Rows]]
"""The places of records that go, and of those that they go for."""


def places(part: int, record_index: RecordIndex) -> NDArray[Any]:
    found = np.empty(len(record_index.lines), PLACE)
    found["part"], found["record"] = part, np.arange(len(found))
    found["piece"], found["line"] = record_index.pieces, record_index.lines
    return found


class Removals:
    def __init__(
        self, scratch: Path, parts: Sequence[Part], pairs: Pairs, reason: str, relation: str
    ) -> None:
        """A drop's detail is `relation` and the other record's origin."""
        self._parts, self._reason, self._relation = parts, reason, relation
        self._pairs = Spill(
            scratch, _PAIR, lambda rows: self._partition(rows["goes"]["part"].astype(np.int64))
        )
        self._open: tuple[int, Rows] | None = None
        for going, staying in pairs:
            rows = np.empty(len(going), _PAIR)
            rows["goes"], rows["for"] = going, staying
            self._pairs.add(rows)

    def apply(self, number: int, part: Candidates) -> None:
        partition = self._partition(number)
        if self._open is None or self._open[0] != partition:
            self._open = partition, self._pairs.partition(partition)
        rows = self._open[1]
        for (_, record, _, _), (other, _, piece, line) in rows[rows["goes"]["part"] == number].tolist():
            origin = self._parts[other].origins[piece].at(line)
            part.drop_record(record, Drop(self._reason, f"{self._relation} {origin}"))

    def close(self) -> None:
        self._pairs.close()

    def _partition(self, part: Any) -> Any:
        return part * PARTITIONS // max(len(self._parts), 1)
