"""The local disk cache of remote objects, which all processes of a machine share."""

import os
import uuid
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyarrow as pa

from headrace.errors import JobError
from headrace.settings.sizes import parse_size
from headrace.store.hashing import digest
from headrace.store.local import file_lock, memory_map, touch

_DEFAULT_SIZE = "20GB"

_FILL_AFTER_EVICTION = 0.9
"""The fraction of the limit that an eviction aims for. The slack spares the next writes a scan."""


def cache_folder() -> Path:
    """Return this machine's cache folder, which `HEADRACE_CACHE` sets, and create it on first use."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace")
    return _create_once(Path(os.environ.get("HEADRACE_CACHE") or default).expanduser().absolute())


@cache
def _create_once(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"HEADRACE_CACHE: cannot make the folder {folder}: {error.strerror}.") from None
    return folder


@dataclass(frozen=True)
class ObjectCache:
    """A least-recently-used cache of objects, whose files take at most `max_bytes` together.

    The file `size` holds the running total, and an object's modification time is when it was last used.
    Evicting an object does not disturb a reader, whose memory map outlives the file.
    """

    folder: Path
    max_bytes: int

    @classmethod
    def from_environment(cls) -> "ObjectCache":
        """Return the cache that `HEADRACE_CACHE` and `HEADRACE_CACHE_SIZE` describe."""
        try:
            return cls(cache_folder(), parse_size(os.environ.get("HEADRACE_CACHE_SIZE") or _DEFAULT_SIZE))
        except ValueError as error:
            raise JobError(f"HEADRACE_CACHE_SIZE: {error}") from None

    def path(self, name: str) -> Path:
        """Return where an object's copy is kept, whether or not it exists."""
        return self.folder / "objects" / name

    def get(self, name: str, fetch: Callable[[], bytes]) -> pa.Buffer:
        """Return an object, and call `fetch` for it if its copy is missing or corrupt.

        If several processes want it at the same time, one fetches it and the others wait.
        """
        data = self._read_verified(name)
        if data is not None:
            return data
        with file_lock(self.folder / "locks" / name[:3]):
            data = self._read_verified(name)  # the lock's last holder may have fetched it
            return self.add(name, fetch()) if data is None else data

    def add(self, name: str, data: bytes | memoryview) -> pa.Buffer:
        """Cache an object, evicting others if need be, and return it. One that can never fit is not kept."""
        if len(data) > self.max_bytes:
            return pa.py_buffer(data)
        path = self.path(name)
        size_file = self.folder / "size"
        with file_lock(self.folder / "locks" / "size"):
            used_bytes = self.max_bytes  # an unknown total counts as full, so that `_evict` measures it
            with suppress(FileNotFoundError, ValueError):
                used_bytes = int(size_file.read_bytes())
            if used_bytes + len(data) > self.max_bytes:
                used_bytes = self._evict(int(self.max_bytes * _FILL_AFTER_EVICTION) - len(data))
            # The total is written first, so that a killed process leaves it too high and never too low.
            size_file.write_text(str(used_bytes + len(data)))
            path.parent.mkdir(exist_ok=True)
            temp_path = path.with_name(f".{uuid.uuid4().hex}")
            temp_path.write_bytes(data)
            return memory_map(temp_path.replace(path))

    def keep_only(self, names: Container[str]) -> None:
        """Delete the copies of all other objects."""
        with file_lock(self.folder / "locks" / "size"):
            for path in self.folder.glob("objects/*"):
                if path.name not in names:
                    path.unlink()
            (self.folder / "size").unlink(missing_ok=True)

    def _read_verified(self, name: str) -> pa.Buffer | None:
        """Return an object's copy and mark it as used, or return None if it is missing or corrupt."""
        with suppress(FileNotFoundError):
            data = memory_map(self.path(name))
            if digest(memoryview(data).cast("B")) == name:
                touch(self.path(name))
                return data
        return None

    def _evict(self, target_bytes: int) -> int:
        """Delete the least recently used objects down to `target_bytes`, and return the size of the rest."""
        files = sorted((path.stat().st_mtime_ns, path) for path in self.folder.glob("objects/*"))
        used_bytes = sum(path.stat().st_size for _, path in files)
        for _, path in files:
            if used_bytes <= target_bytes:
                break
            used_bytes -= path.stat().st_size
            path.unlink()
        return used_bytes
