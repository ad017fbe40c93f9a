"""Partitioned arrays that spill to disk, for joins and deduplication over more rows than fit in memory."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUM_PARTITIONS = 256
"""The number of partitions. A partition's index must fit in one byte."""
MAX_BUFFER_BYTES = 16 << 20
"""The default for the most bytes that a `Spill` buffers."""

Rows = NDArray[Any]
"""A one-dimensional array, usually with a structured dtype."""


class Spill:
    """Collects rows, and gives them back by partition, so that only one partition need fit in memory.

    `partition_of` maps an array of rows to their partitions, each below `NUM_PARTITIONS`. Rows stay in memory
    until they exceed `max_buffer_bytes`. They are then appended to one file for each partition, in a
    temporary folder under `parent`. Within a partition, rows keep the order in which they were added.
    """

    def __init__(
        self,
        parent: Path,
        dtype: np.dtype[Any],
        partition_of: Callable[[Rows], Rows],
        max_buffer_bytes: int | None = None,
    ) -> None:
        self._parent = parent
        self._dtype = dtype
        self._partition_of = partition_of
        self._max_buffer_bytes = max_buffer_bytes or MAX_BUFFER_BYTES
        self._buffer: list[Rows] = []
        self._buffer_bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None  # None until the first flush

    def add(self, rows: Rows) -> None:
        """Append rows. The array is not copied, so the caller must not change it afterwards."""
        self._buffer.append(rows)
        self._buffer_bytes += rows.nbytes
        if self._buffer_bytes > self._max_buffer_bytes:
            self._flush()

    def partition(self, index: int) -> Rows:
        """Return the rows of one partition."""
        if self._folder is None:
            all_rows = self._concatenate_buffer()
            self._buffer = [all_rows]
            rows: Rows = all_rows[self._partition_of(all_rows) == index]
            return rows
        self._flush()
        return np.fromfile(Path(self._folder.name, str(index)), self._dtype)

    def drain(self) -> Iterator[Rows]:
        """Yield all rows, in arrays that never split a partition, and then delete the files.

        If nothing was spilled, one array holds all partitions, in the order in which the rows were added.
        """
        if self._folder is None:
            yield self._concatenate_buffer()
        else:
            with self._folder:
                yield from map(self.partition, range(NUM_PARTITIONS))
        self._buffer = []

    def close(self) -> None:
        """Delete the files."""
        if self._folder:
            self._folder.cleanup()

    def _concatenate_buffer(self) -> Rows:
        """Join the buffered arrays as bytes, since `np.concatenate` copies structs field by field."""
        if len(self._buffer) == 1:
            return self._buffer[0]
        return np.frombuffer(
            b"".join(rows.astype(self._dtype, copy=False).tobytes() for rows in self._buffer), self._dtype
        )

    def _flush(self) -> None:
        """Append the buffered rows to the files of their partitions."""
        if not self._buffer:
            return
        if self._folder is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(dir=self._parent)
        rows = self._concatenate_buffer()
        self._buffer = []
        self._buffer_bytes = 0
        partitions = self._partition_of(rows).astype(np.uint8)
        ends = np.cumsum(np.bincount(partitions, minlength=NUM_PARTITIONS))
        sorted_rows = rows.take(np.argsort(partitions, kind="stable"))
        for index, partition_rows in enumerate(np.split(sorted_rows, ends[:-1])):
            with Path(self._folder.name, str(index)).open("ab") as file:
                file.write(partition_rows.tobytes())


def find_repeated(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the hashes that occur more than once, sorted. One that occurs n times is listed n - 1 times."""
    sorted_hashes = np.sort(hashes)
    repeated: NDArray[np.uint64] = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    return repeated
