"""Finds judged documents in a corpus, and checks that its ids are distinct."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class RepeatedId(Exception):
    def __init__(self, first: int, second: int) -> None:
        super().__init__(first, second)
        self.rows = first, second


def join(judged: pa.ChunkedArray, corpus: pa.ChunkedArray) -> NDArray[np.int64]:
    """For each of `judged`, its row in `corpus` or -1. One hash join, whose table holds the judged side."""
    _check_distinct(corpus)
    left = pa.table({"id": corpus, "row": np.arange(len(corpus))})
    right = pa.table({"id": judged, "judgment": np.arange(len(judged))})
    pairs = left.join(right, "id", join_type="inner")
    rows = np.full(len(judged), -1)
    rows[pairs["judgment"].to_numpy()] = pairs["row"].to_numpy()
    return rows


def _check_distinct(ids: pa.ChunkedArray) -> None:
    """Sorting cheap hashes costs a fraction of a hash table of all ids. Equal hashes are then compared."""
    hashes = np.concatenate([np.empty(0, np.uint64), *(_hashes(chunk) for chunk in _blocks(ids))])
    ordered = np.sort(hashes)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        suspects = np.flatnonzero(np.isin(hashes, repeated))
        first: dict[str, int] = {}
        for row, name in zip(suspects.tolist(), ids.take(suspects).to_pylist(), strict=True):
            if first.setdefault(name, row) != row:
                raise RepeatedId(first[name], row)


def _blocks(ids: pa.ChunkedArray) -> list[pa.Array]:
    size = 1 << 15  # so that the arrays of one block stay in the processor's cache
    return [chunk.slice(start, size) for chunk in ids.chunks for start in range(0, len(chunk), size)]


def _hashes(ids: pa.Array) -> NDArray[Any]:
    """Mixes each string's bytes, eight at a time."""
    _, offset_buffer, data_buffer = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(ids) + 1, ids.offset * 4).astype(np.int64)
    data = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    data[:-8] = np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]]
    words = np.ndarray(len(data) - 7, "<u8", data, strides=1)  # one starts at every byte
    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    masks = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)

    hashes = left.astype(np.uint64) << np.uint64(56)
    rows: Any = slice(None)
    while len(starts):
        mixed = (hashes[rows] ^ (words[starts] & masks[np.minimum(left, 8)])) * np.uint64(0x9E3779B97F4A7C15)
        hashes[rows] = mixed ^ (mixed >> np.uint64(32))
        longer = np.flatnonzero(left > 8)
        if len(longer) < len(left):
            rows, starts, left = np.arange(len(hashes))[rows][longer], starts[longer], left[longer]
        starts, left = starts + 8, left - 8
    return hashes
