"""Exact deduplication: finds the records whose `Kind.identity` equals that of an earlier record."""

from pathlib import Path

import numpy as np

from headrace.dedup.removals import LOCATION, Matches, NumberedParts, locate_records
from headrace.store.spill import NUM_PARTITIONS, Spill, find_repeated

_IDENTITY_ROW = np.dtype([("high", "<u8"), ("low", "<u8"), ("location", LOCATION)])
"""The two halves of a record's 128-bit identity hash, and its location."""


def find_duplicates(scratch: Path, parts: NumberedParts) -> Matches:
    """Match each duplicate with the first record that has its identity, in the order of `parts`.

    The hashes are partitioned by value and spill to `scratch`, so only one partition must fit in memory.
    """
    identities = Spill(scratch, _IDENTITY_ROW, lambda rows: rows["low"] % NUM_PARTITIONS)
    for number, part in parts:
        rows = np.empty(len(part.is_kept), _IDENTITY_ROW)
        rows["high"], rows["low"] = np.frombuffer(part.record_index.identities, "<u8").reshape(-1, 2).T
        rows["location"] = locate_records(number, part.record_index)
        identities.add(rows.compress(part.is_kept))
    for rows in identities.drain():
        # One half of the hash rules out most records, which leaves few to sort by both halves.
        repeated = find_repeated(rows["high"])
        if not len(repeated):
            continue
        rows = rows.compress(np.isin(rows["high"], repeated))
        rows = rows[np.lexsort((rows["low"], rows["high"]))]  # stable, so the earliest record comes first
        is_first = np.ones(len(rows), bool)
        is_first[1:] = (rows["high"][1:] != rows["high"][:-1]) | (rows["low"][1:] != rows["low"][:-1])
        originals = rows["location"][is_first][np.cumsum(is_first) - 1]
        yield rows["location"][~is_first], originals[~is_first]
