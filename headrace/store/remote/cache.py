"""The local copies of a remote store's objects. All processes of a machine share them."""

import os
import uuid
from collections.abc import Callable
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

_AFTER_EVICTION = 0.9


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace")
    return _made(Path(os.environ.get("HEADRACE_CACHE") or usual).expanduser().absolute())


@cache
def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"HEADRACE_CACHE: cannot make the folder {folder}: {error.strerror}.") from None
    return folder


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int

    @classmethod
    def here(cls) -> "Cache":
        try:
            return cls(cache_folder(), parse_size(os.environ.get("HEADRACE_CACHE_SIZE") or _DEFAULT_SIZE))
        except ValueError as error:
            raise JobError(f"HEADRACE_CACHE_SIZE: {error}") from None

    def path(self, name: str) -> Path:
        return self.folder / "objects" / name

    def get(self, name: str, fetch: Callable[[], bytes]) -> pa.Buffer:
        """Of the processes that want an object at one time, one fetches it. A damaged copy is replaced."""
        if (data := self._verified(name)) is None:
            with file_lock(self.folder / "locks" / name[:3]):
                if (data := self._verified(name)) is None:
                    return self.add(name, fetch())
        return data

    def add(self, name: str, data: bytes | memoryview) -> pa.Buffer:
        if len(data) > self.limit:
            return pa.py_buffer(data)
        path, total = self.path(name), self.folder / "size"
        with file_lock(self.folder / "locks" / "size"):
            size = self.limit
            with suppress(FileNotFoundError, ValueError):
                size = int(total.read_bytes())
            if size + len(data) > self.limit:
                size = self._evict(int(self.limit * _AFTER_EVICTION) - len(data))
            total.write_text(str(size + len(data)))  # first, so that a kill leaves it too high
            path.parent.mkdir(exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            draft.write_bytes(data)
            return memory_map(draft.replace(path))

    def _verified(self, name: str) -> pa.Buffer | None:
        with suppress(FileNotFoundError):
            data = memory_map(self.path(name))
            if digest(memoryview(data).cast("B")) == name:
                touch(self.path(name))
                return data
        return None

    def _evict(self, most: int) -> int:
        """Removes those that were used longest ago, and returns the size of the rest."""
        files = sorted((path.stat().st_mtime_ns, path) for path in self.folder.glob("objects/*"))
        size = sum(path.stat().st_size for _, path in files)
        for _, path in files:
            if size <= most:
                break
            size -= path.stat().st_size
            path.unlink()
        return size
