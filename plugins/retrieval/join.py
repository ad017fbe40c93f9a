"""Finds judged documents in a corpus, and checks that its ids are distinct."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.store.spill import PARTITIONS, Spill, find_repeated

PARTITION_ROWS = 1 << 23


class RepeatedId(Exception):
    def __init__(self, first: int, second: int) -> None:
        super().__init__(first, second)
        self.rows = first, second


def join(judged: pa.ChunkedArray, corpus: pa.ChunkedArray, scratch: Path) -> NDArray[np.int64]:
    """For each of `judged`, its row in `corpus` or -1. The corpus passes by in partitions."""
    _check_distinct(corpus, scratch)
    right = pa.table({"id": judged, "judgment": np.arange(len(judged))})
    rows = np.full(len(judged), -1)
    for start in range(0, len(corpus), PARTITION_ROWS):
        ids = corpus.slice(start, PARTITION_ROWS)
        pairs = pa.table({"id": ids, "row": np.arange(start, start + len(ids))}).join(
            right, "id", join_type="inner"
        )
        rows[pairs["judgment"].to_numpy()] = pairs["row"].to_numpy()
    return rows


def texts_at(texts: pa.ChunkedArray, rows: NDArray[np.int64]) -> list[str | None]:
    """None for -1. Arrow's own `take` would first copy all chunks into one."""
    found: list[str | None] = [None] * len(rows)
    order, start = np.argsort(rows), 0
    ordered = rows[order]
    for chunk in texts.chunks:
        places = order[slice(*ordered.searchsorted([start, start + len(chunk)]))]
        for place, text in zip(places.tolist(), chunk.take(rows[places] - start).to_pylist(), strict=True):
            found[place] = text
        start += len(chunk)
    return found


def _check_distinct(ids: pa.ChunkedArray, scratch: Path) -> None:
    """Sorting cheap hashes costs a fraction of a hash table of all ids. Equal hashes are then compared."""
    hashes = Spill(scratch, np.dtype(np.uint64), lambda some: some % PARTITIONS, 8 * PARTITION_ROWS)
    for block in _blocks(ids):
        hashes.add(_hashes(block))
    suspect = np.concatenate([find_repeated(some) for some in hashes.drain()])
    first: dict[str, int] = {}
    start = 0
    for block in _blocks(ids) if len(suspect) else ():
        places = np.flatnonzero(np.isin(_hashes(block), suspect))
        for row, name in zip((start + places).tolist(), block.take(places).to_pylist(), strict=True):
            if first.setdefault(name, row) != row:
                raise RepeatedId(first[name], row)
        start += len(block)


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
