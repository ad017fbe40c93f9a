"""Finds the records that repeat an earlier one."""

from pathlib import Path

import numpy as np

from headrace.dedup.removals import PLACE, Numbered, Pairs, places
from headrace.store.spill import PARTITIONS, Spill, find_repeated

_HASHED = np.dtype([("high", "<u8"), ("low", "<u8"), ("place", PLACE)])


def duplicates(scratch: Path, parts: Numbered) -> Pairs:
    """Of records with equal identities, the first that arrives stays."""
    hashed = Spill(scratch, _HASHED, lambda rows: rows["low"] % PARTITIONS)
    for number, part in parts:
        rows = np.empty(len(part.alive), _HASHED)
        rows["high"], rows["low"] = np.frombuffer(part.record_index.identities, "<u8").reshape(-1, 2).T
        rows["place"] = places(number, part.record_index)
        hashed.add(rows.compress(part.alive))
    for rows in hashed.drain():
        if not len(twice := find_repeated(rows["high"])):
            continue
        rows = rows.compress(np.isin(rows["high"], twice))  # few are left to compare whole
        rows = rows[np.lexsort((rows["low"], rows["high"]))]
        first = np.ones(len(rows), bool)
        first[1:] = (rows["high"][1:] != rows["high"][:-1]) | (rows["low"][1:] != rows["low"][:-1])
        yield rows["place"][~first], rows["place"][first][np.cumsum(first) - 1][~first]
