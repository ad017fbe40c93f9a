"""Finds the records that repeat an earlier one, in bounded memory."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.accounts import DUPLICATE
from headrace.candidates import Candidates
from headrace.errors import Drop
from headrace.parts import Part
from headrace.spilling import PARTITIONS, Rows, Spill, repeated

_PLACE = [(name, "<u4") for name in ("part", "record", "piece", "line")]
_HASHED = np.dtype([("high", "<u8"), ("low", "<u8"), *_PLACE])
_REMOVED = np.dtype([*_PLACE, ("other", "<u4")])
"""The part and record that go, and the piece, line and part of the one that stays."""


class Duplicates:
    def __init__(self, scratch: Path, parts: Sequence[Part]) -> None:
        """`parts` has those of all sources. A part is named by its place there."""
        self._scratch, self._parts = scratch, parts
        self._removed = Spill(scratch, _REMOVED, lambda rows: self._partition(rows["part"].astype(np.int64)))
        self._open: tuple[int, Rows] | None = None

    def find(self, parts: Iterable[tuple[int, Candidates]]) -> None:
        """Of records with equal identities, the first that arrives stays."""
        hashed = Spill(self._scratch, _HASHED, lambda rows: rows["low"] % PARTITIONS)
        for number, part in parts:
            rows, ledger = np.empty(len(part.alive), _HASHED), part.ledger
            rows["high"], rows["low"] = np.frombuffer(ledger.identities, "<u8").reshape(-1, 2).T
            rows["part"], rows["record"] = number, np.arange(len(rows))
            rows["piece"], rows["line"] = ledger.pieces, ledger.lines
            hashed.add(rows[part.alive])
        for rows in hashed.drain():
            rows = rows[np.isin(rows["high"], repeated(rows["high"]))]  # few are left to compare whole
            rows = rows[np.lexsort((rows["low"], rows["high"]))]
            first = np.ones(len(rows), bool)
            first[1:] = (rows["high"][1:] != rows["high"][:-1]) | (rows["low"][1:] != rows["low"][:-1])
            originals = rows[first][np.cumsum(first) - 1]
            columns = rows["part"], rows["record"], originals["piece"], originals["line"], originals["part"]
            self._removed.add(np.rec.fromarrays(columns, _REMOVED)[~first])

    def drop(self, number: int, part: Candidates) -> Candidates:
        partition = self._partition(number)
        if self._open is None or self._open[0] != partition:
            self._open = partition, self._removed.partition(partition)
        for _, record, piece, line, other in self._open[1][self._open[1]["part"] == number].tolist():
            part.drop_record(record, Drop(DUPLICATE, f"same as {self._parts[other].origins[piece].at(line)}"))
        return part

    def close(self) -> None:
        self._removed.close()

    def _partition(self, part: Any) -> Any:
        return part * PARTITIONS // max(len(self._parts), 1)
