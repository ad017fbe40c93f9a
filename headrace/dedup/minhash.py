"""Finds the records that nearly repeat an earlier one, by MinHash."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import rensa

from headrace.dedup.removals import PLACE, Numbered, Pairs, places
from headrace.dedup.word_hashes import WordHashes
from headrace.shards.shard import Shard, token_column
from headrace.store import Store
from headrace.store.spill import PARTITIONS, Spill

ALGORITHM = rensa.RMinHash.ALGORITHM_VERSION

# A pair that is 80% alike shares one of 32 bands of 4 almost surely, and one that is 20% alike seldom.
_SHINGLE_WORDS, _BANDS, _HASHES, _ALIKE = 5, 32, 128, 0.8
_SIGNED = np.dtype([("place", PLACE), ("signature", "<u2", _HASHES)])
_BANDED = np.dtype([("key", "<u8"), ("number", "<i8")])
_AT_ONCE = 1 << 16


def signatures(prose: WordHashes) -> pa.Array:
    """The low 16 bits of each minimum, so that a band is one 64-bit number."""
    hashes, starts = prose.grams(_SHINGLE_WORDS)
    offsets = np.searchsorted(starts, prose.offsets).astype(np.uint64)
    rows = rensa.RMinHash.digest_matrix_from_flat_token_hashes(hashes, offsets, _HASHES, 0).to_rows()
    values = np.array(rows, np.uint32).astype("<u2").ravel()
    return token_column(values, np.arange(len(rows) + 1, dtype=np.int64) * _HASHES)


def near_duplicates(store: Store, parts: Numbered) -> Pairs:
    """A record goes if it is like one that arrived before it. Signatures and bands lie on disk."""
    bands = Spill(store.scratch, _BANDED, lambda rows: rows["key"] % np.uint64(PARTITIONS))
    with tempfile.NamedTemporaryFile(dir=store.scratch) as file:
        count = 0
        for number, part in parts:
            shard = Shard(store, part.part.word_hashes)
            chosen = part.alive & (np.diff(shard.flat("words")[1]) > 0)
            signed = np.empty(chosen.sum(), _SIGNED)
            signed["place"] = places(number, part.record_index)[chosen]
            signed["signature"] = own = shard.flat("signature")[0].reshape(-1, _HASHES)[chosen]
            file.write(signed.tobytes())
            rows = np.empty((len(signed), _BANDS), _BANDED)
            rows["key"] = own.view("<u8") + np.arange(_BANDS, dtype=np.uint64)
            rows["number"] = np.arange(count, count := count + len(signed))[:, None]
            bands.add(rows.ravel())
        file.flush()
        if count:
            yield from _alike(Path(file.name), bands)


def _alike(file: Path, bands: Spill) -> Pairs:
    """Within a band's bucket, each record is compared with the first, and with the one before it."""
    signed = np.memmap(file, _SIGNED, "r")
    earliest = np.arange(len(signed))
    for rows in bands.drain():
        rows = rows[np.argsort(rows["key"], kind="stable")]
        numbers, first = rows["number"], np.ones(len(rows), bool)
        first[1:] = rows["key"][1:] != rows["key"][:-1]
        heads, later = numbers[first][np.cumsum(first) - 1], np.flatnonzero(~first)
        for start in range(0, len(later), _AT_ONCE):
            some = later[start : start + _AT_ONCE]
            for others in (heads[some], numbers[some - 1]):
                own = numbers[some]
                own, others = own[others < earliest[own]], others[others < earliest[own]]
                alike = (signed["signature"][own] == signed["signature"][others]).mean(axis=1) >= _ALIKE
                np.minimum.at(earliest, own[alike], others[alike])
    going = np.flatnonzero(earliest < np.arange(len(signed)))
    for start in range(0, len(going), _AT_ONCE):
        some = going[start : start + _AT_ONCE]
        yield signed["place"][some], signed["place"][earliest[some]]
