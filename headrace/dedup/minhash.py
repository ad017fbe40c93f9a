"""Near-duplicate detection with MinHash (Broder, 1997) and locality-sensitive hashing.

1. A record's shingles are its 5-grams of words, after boilerplate is removed. Its signature is their minimum
   under each of 128 hash functions. The fraction of equal entries in two signatures estimates the Jaccard
   similarity of the records.
2. Each signature is cut into 32 bands of 4 entries, and records with an equal band fall into one bucket. A
   pair that is 80% similar almost surely shares a bucket, and one that is 20% similar seldom does.
3. Within a bucket, each record is compared with the first one and with the one before it, which keeps the
   cost linear. It is a near duplicate if at least 80% of their entries are equal.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import rensa

from headrace.dedup.removals import LOCATION, Matches, NumberedParts, locate_records
from headrace.dedup.word_hashes import WordHashes
from headrace.shards.shard import Shard, build_list_column
from headrace.store import Store
from headrace.store.spill import NUM_PARTITIONS, Spill

ALGORITHM_VERSION = rensa.RMinHash.ALGORITHM_VERSION
"""Part of the cache key of signatures, since those of different versions cannot be compared."""

_SHINGLE_WORDS = 5
_NUM_HASHES = 128
_NUM_BANDS = 32
_MIN_SIMILARITY = 0.8
_MAX_ROWS_PER_CHUNK = 1 << 16

_SIGNATURE_ROW = np.dtype([("location", LOCATION), ("signature", "<u2", _NUM_HASHES)])
_BAND_ROW = np.dtype([("bucket", "<u8"), ("record", "<i8")])
"""One band of one record. `record` is a position in the file of signatures."""


def compute_signatures(word_hashes: WordHashes) -> pa.Array:
    """Return a column with the MinHash signature of each record, shape `[records, 128]`.

    Only the low 16 bits of each minimum are kept, so that a band of 4 can be read as one 64-bit integer.
    """
    shingles, starts = word_hashes.hash_ngrams(_SHINGLE_WORDS)
    offsets = np.searchsorted(starts, word_hashes.offsets).astype(np.uint64)
    rows = rensa.RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets, _NUM_HASHES, 0).to_rows()
    values = np.array(rows, np.uint32).astype("<u2").ravel()
    return build_list_column(values, np.arange(len(rows) + 1, dtype=np.int64) * _NUM_HASHES)


def find_near_duplicates(store: Store, parts: NumberedParts) -> Matches:
    """Match each near duplicate with an earlier record that it resembles, in the order of `parts`.

    Signatures go to a temporary file and bands spill to disk, so neither has to fit in memory.
    """
    bands = Spill(store.scratch, _BAND_ROW, lambda rows: rows["bucket"] % np.uint64(NUM_PARTITIONS))
    with tempfile.NamedTemporaryFile(dir=store.scratch) as signature_file:
        num_records = 0
        for number, part in parts:
            table = Shard(store, part.part.word_hashes)
            _, word_offsets = table.flat("words")
            is_compared = part.is_kept & (np.diff(word_offsets) > 0)
            signatures = table.flat("signature")[0].reshape(-1, _NUM_HASHES)[is_compared]

            signature_rows = np.empty(len(signatures), _SIGNATURE_ROW)
            signature_rows["location"] = locate_records(number, part.record_index)[is_compared]
            signature_rows["signature"] = signatures
            signature_file.write(signature_rows.tobytes())

            # Adding a band's number keeps equal values in different bands out of the same bucket.
            band_rows = np.empty((len(signatures), _NUM_BANDS), _BAND_ROW)
            band_rows["bucket"] = signatures.view("<u8") + np.arange(_NUM_BANDS, dtype=np.uint64)
            band_rows["record"] = np.arange(num_records, num_records + len(signatures))[:, None]
            bands.add(band_rows.ravel())
            num_records += len(signatures)
        signature_file.flush()
        if num_records:
            yield from _compare_within_buckets(Path(signature_file.name), bands)


def _compare_within_buckets(signature_file: Path, bands: Spill) -> Matches:
    """Match each record with the earliest similar one among those that it is compared with."""
    signature_rows = np.memmap(signature_file, _SIGNATURE_ROW, "r")
    signatures, locations = signature_rows["signature"], signature_rows["location"]
    earliest_match = np.arange(len(signature_rows))  # a record's own position while it has no match
    for rows in bands.drain():
        rows = rows[np.argsort(rows["bucket"], kind="stable")]
        records = rows["record"]
        starts_bucket = np.ones(len(rows), bool)
        starts_bucket[1:] = rows["bucket"][1:] != rows["bucket"][:-1]
        first_in_bucket = records[starts_bucket][np.cumsum(starts_bucket) - 1]
        later_rows = np.flatnonzero(~starts_bucket)
        for start in range(0, len(later_rows), _MAX_ROWS_PER_CHUNK):
            chunk = later_rows[start : start + _MAX_ROWS_PER_CHUNK]
            for earlier in (first_in_bucket[chunk], records[chunk - 1]):
                later = records[chunk]
                could_improve = earlier < earliest_match[later]
                later, earlier = later[could_improve], earlier[could_improve]
                is_similar = (signatures[later] == signatures[earlier]).mean(axis=1) >= _MIN_SIMILARITY
                np.minimum.at(earliest_match, later[is_similar], earlier[is_similar])
    duplicates = np.flatnonzero(earliest_match < np.arange(len(signature_rows)))
    for start in range(0, len(duplicates), _MAX_ROWS_PER_CHUNK):
        chunk = duplicates[start : start + _MAX_ROWS_PER_CHUNK]
        yield locations[chunk], locations[earliest_match[chunk]]
