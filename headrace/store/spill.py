"""Rows that may not fit in memory, in partitions that do."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PARTITIONS = 256
MEMORY_BYTES = 16 << 20

Rows = NDArray[Any]


class Spill:
    """Until it outgrows `memory` it has no files. Within a partition, rows keep their order."""

    def __init__(
        self,
        parent: Path,
        dtype: np.dtype[Any],
        partition_of: Callable[[Rows], Rows],
        memory: int | None = None,
    ) -> None:
        self._memory = memory or MEMORY_BYTES
        self._parent, self._dtype, self._partition_of = parent, dtype, partition_of
        self._held: list[Rows] = []
        self._bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, rows: Rows) -> None:
        self._held.append(rows)
        self._bytes += rows.nbytes
        if self._bytes > self._memory:
            self._flush()

    def partition(self, number: int) -> Rows:
        if self._folder is None:
            self._held = [self._joined()]
            chosen: Rows = self._held[0][self._partition_of(self._held[0]) == number]
            return chosen
        self._flush()
        return np.fromfile(Path(self._folder.name, str(number)), self._dtype)

    def drain(self) -> Iterator[Rows]:
        """All rows, in runs of whole partitions. Then it removes its files."""
        if self._folder is None:
            yield self._joined()
        else:
            with self._folder:
                yield from map(self.partition, range(PARTITIONS))
        self._held = []

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _joined(self) -> Rows:
        """As bytes, since NumPy copies records field by field."""
        if len(self._held) == 1:
            return self._held[0]
        return np.frombuffer(
            b"".join(rows.astype(self._dtype, copy=False).tobytes() for rows in self._held), self._dtype
        )

    def _flush(self) -> None:
        if not self._held:
            return
        if self._folder is None:
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(dir=self._parent)
        rows, self._held, self._bytes = self._joined(), [], 0
        numbers = self._partition_of(rows).astype(np.uint8)
        ends = np.cumsum(np.bincount(numbers, minlength=PARTITIONS))
        for number, some in enumerate(np.split(rows.take(np.argsort(numbers, kind="stable")), ends[:-1])):
            with Path(self._folder.name, str(number)).open("ab") as file:
                file.write(some.tobytes())


def find_repeated(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Those that occur more than once."""
    ordered = np.sort(hashes)
    found: NDArray[np.uint64] = ordered[1:][ordered[1:] == ordered[:-1]]
    return found
