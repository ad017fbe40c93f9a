"""Joins the document ids of relevance judgments to a large corpus, and checks that its ids are unique."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.store.spill import NUM_PARTITIONS, Spill, find_repeated

PARTITION_ROWS = 1 << 23
"""The most corpus ids in one Arrow join, which bounds its memory."""

_MAX_IDS_PER_BLOCK = 1 << 15  # so that the arrays of one block stay in the CPU cache
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


class DuplicateIdError(Exception):
    """Two documents of a corpus have the same id. `rows` has their row numbers, in ascending order."""

    def __init__(self, first: int, second: int) -> None:
        super().__init__(first, second)
        self.rows = first, second


def join(judged_ids: pa.ChunkedArray, corpus_ids: pa.ChunkedArray, scratch: Path) -> NDArray[np.int64]:
    """Return the row in `corpus_ids` of each of `judged_ids`, or -1 for an id that the corpus lacks.

    Raise `DuplicateIdError` if the corpus has an id twice. That check may spill to the folder `scratch`.
    """
    _check_unique(corpus_ids, scratch)
    judgments = pa.table({"id": judged_ids, "judgment": np.arange(len(judged_ids))})
    rows = np.full(len(judged_ids), -1)
    for start in range(0, len(corpus_ids), PARTITION_ROWS):
        ids = corpus_ids.slice(start, PARTITION_ROWS)
        partition = pa.table({"id": ids, "row": np.arange(start, start + len(ids))})
        matches = partition.join(judgments, "id", join_type="inner")
        rows[matches["judgment"].to_numpy()] = matches["row"].to_numpy()
    return rows


def take_texts(texts: pa.ChunkedArray, rows: NDArray[np.int64]) -> list[str | None]:
    """Return the text in each of `rows`, or None for -1.

    This goes chunk by chunk, because Arrow's `take` would first copy all chunks into one.
    """
    result: list[str | None] = [None] * len(rows)
    order = np.argsort(rows)
    sorted_rows = rows[order]
    start = 0
    for chunk in texts.chunks:
        indices = order[slice(*sorted_rows.searchsorted([start, start + len(chunk)]))]
        for index, text in zip(indices.tolist(), chunk.take(rows[indices] - start).to_pylist(), strict=True):
            result[index] = text
        start += len(chunk)
    return result


def _check_unique(ids: pa.ChunkedArray, scratch: Path) -> None:
    """Raise `DuplicateIdError` for the first id that occurs again.

    Sorting cheap hashes costs a fraction of building a hash table of all ids. So a first pass finds the
    hashes that repeat, and a second compares only the ids that have one of those.
    """
    spill = Spill(scratch, np.dtype(np.uint64), lambda hashes: hashes % NUM_PARTITIONS, 8 * PARTITION_ROWS)
    for block in _split_blocks(ids):
        spill.add(_hash_ids(block))
    collisions = np.concatenate([find_repeated(hashes) for hashes in spill.drain()])
    if not len(collisions):
        return
    first_rows: dict[str, int] = {}
    start = 0
    for block in _split_blocks(ids):
        indices = np.flatnonzero(np.isin(_hash_ids(block), collisions))
        for row, document_id in zip((start + indices).tolist(), block.take(indices).to_pylist(), strict=True):
            first_row = first_rows.setdefault(document_id, row)
            if first_row != row:
                raise DuplicateIdError(first_row, row)
        start += len(block)


def _split_blocks(ids: pa.ChunkedArray) -> list[pa.Array]:
    size = _MAX_IDS_PER_BLOCK
    return [chunk.slice(start, size) for chunk in ids.chunks for start in range(0, len(chunk), size)]


def _hash_ids(ids: pa.Array) -> NDArray[Any]:
    """Return a uint64 hash of each string, computed for all strings at once from Arrow's buffers.

    A hash starts from the string's length. Each iteration mixes the next eight bytes into it, by a
    multiplication and an xor-shift, and continues with the strings that have bytes left.
    """
    _, offset_buffer, data_buffer = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(ids) + 1, ids.offset * 4).astype(np.int64)
    data = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    data[:-8] = np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]]
    words = np.ndarray(len(data) - 7, "<u8", data, strides=1)  # overlapping: one starts at every byte
    starts = offsets[:-1] - offsets[0]
    remaining = np.diff(offsets)
    masks = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)  # masks[n] keeps n bytes

    hashes = remaining.astype(np.uint64) << np.uint64(56)
    active: Any = slice(None)  # the strings with bytes left, as a slice while that is all of them
    while len(starts):
        mixed = (hashes[active] ^ (words[starts] & masks[np.minimum(remaining, 8)])) * _MULTIPLIER
        hashes[active] = mixed ^ (mixed >> np.uint64(32))
        unfinished = np.flatnonzero(remaining > 8)
        if len(unfinished) < len(remaining):
            active = np.arange(len(hashes))[active][unfinished]
            starts = starts[unfinished]
            remaining = remaining[unfinished]
        starts = starts + 8
        remaining = remaining - 8
    return hashes
