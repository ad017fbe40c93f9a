"""The store: files named by their content, and a memo of which inputs gave which files."""

import errno
import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec
import pyarrow as pa

from headrace.errors import BusyError, CorruptFileError, HeadraceError, JobError
from headrace.store import local
from headrace.store.hashing import digest
from headrace.store.paths import StorePath, hold_lock, to_store_path, write_file
from headrace.store.remote.cache import Cache, cache_folder
from headrace.store.remote.lease import SECONDS, hold_lease
from headrace.store.remote.url import Url
from headrace.strings.urls import redact, strip_passwords

S = TypeVar("S")
T = TypeVar("T")

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REBUILD = "Prepare the job again to rebuild it."


@dataclass(frozen=True)
class Store:
    """In a folder."""

    root: StorePath
    remote: ClassVar[bool] = False
    threads: ClassVar[int] = 2
    """How many reads to have under way."""

    @staticmethod
    def at(root: StorePath) -> "Store":
        return RemoteStore(root) if isinstance(root, Url) else Store(root)

    @staticmethod
    def create(location: str | StorePath) -> "Store":
        root = to_store_path(location)
        if isinstance(root, Url):
            if strip_passwords(str(root)) != str(root) or "?" in str(root):
                raise JobError(
                    f"{redact(str(root))}: give credentials in the environment, not in the address."
                )
            return RemoteStore(root)
        try:
            if not root.is_dir():
                root.mkdir(parents=True, exist_ok=True)
                (root / ".gitignore").write_text("*\n")
        except OSError as error:
            raise JobError(f"Cannot create the store {root}: {error.strerror}.") from None
        return Store(root)

    @property
    def local(self) -> Path:
        """For what only this machine needs, such as downloads."""
        assert isinstance(self.root, Path)
        return self.root

    @property
    def scratch(self) -> Path:
        return self.local / "scratch"

    def path(self, name: str) -> StorePath:
        return self.root / "objects" / name[:2] / name

    def file(self, name: str, *, lasting: bool = False) -> Path:
        """For a reader that needs a path. Unless it is `lasting`, a cache may drop the file later."""
        return self.local / "objects" / name[:2] / name

    def has(self, name: str) -> bool:
        """Also marks it as in use."""
        return local.touch(self.file(name))

    def put(self, data: bytes | memoryview) -> str:
        name = digest(data)
        if not self.has(name):
            write_file(self.path(name), data)
        return name

    def get(self, name: str) -> pa.Buffer:
        """Maps a file into memory and verifies it. A damaged one is removed, so that it is built again."""
        try:
            data = local.memory_map(self.file(name))
        except FileNotFoundError:
            raise CorruptFileError(f"{self.path(name)} is missing. {_REBUILD}") from None
        if digest(memoryview(data).cast("B")) != name:
            raise self._damaged(name)
        return data

    def verify(self, name: str) -> None:
        """Finds damage early, where that is cheap. Every reader verifies again."""
        self.get(name)

    def remove_corrupt(self) -> None:
        """A power cut seldom damages only one file."""
        for path in self.local.glob("objects/*/[!.]*"):
            with suppress(CorruptFileError):
                self.verify(path.name)

    def map(self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        """For many small requests."""
        return list(map(function, items))

    def put_value(self, value: object) -> str:
        return self.put(msgspec.msgpack.encode(value))

    def get_value(self, name: str, shape: type[T]) -> T:
        return msgspec.msgpack.decode(self.get(name), type=shape)

    def cache_put(self, key: str, value: object) -> None:
        write_file(self._memo(key), msgspec.json.encode(value))

    def cache_get(self, key: str, shape: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self._memo(key).read_bytes(), type=shape)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave an empty file
            return None

    @contextmanager
    def in_use(self) -> Iterator[float]:
        """While this lasts, `gc` frees nothing that has been touched since the time that it yields."""
        marker = self.local / "active" / uuid.uuid4().hex
        with hold_lock(marker):
            try:
                yield marker.stat().st_mtime
            finally:
                marker.unlink(missing_ok=True)

    def in_use_since(self) -> float:
        """For `gc`, which holds its lock: when the oldest running command began, or now."""
        with self.in_use() as now:
            for marker in filter(local.is_locked, self.local.glob("active/*")):
                with suppress(FileNotFoundError):
                    now = min(now, marker.stat().st_mtime)
        return now

    def _memo(self, key: str) -> StorePath:
        return self.root / "memo" / key[:2] / key

    def _damaged(self, name: str) -> CorruptFileError:
        self.path(name).unlink(missing_ok=True)
        return CorruptFileError(f"{self.path(name)} was damaged, and is removed. {_REBUILD}")


@dataclass(frozen=True)
class RemoteStore(Store):
    """At an `fsspec` address. Objects are read through this machine's cache."""

    root: Url
    remote: ClassVar[bool] = True
    threads: ClassVar[int] = 16

    @property
    def local(self) -> Path:
        return cache_folder() / "stores" / digest(str(self.root).encode())

    def file(self, name: str, *, lasting: bool = False) -> Path:
        data, cached, kept = self.get(name), Cache.here().path(name), self.local / "files" / name
        if not lasting and cached.exists():
            return cached
        write_file(kept, memoryview(data).cast("B"))
        return kept

    def has(self, name: str) -> bool:
        return self.path(name).exists()

    def put(self, data: bytes | memoryview) -> str:
        name = super().put(data)
        if not local.touch((cache := Cache.here()).path(name)):  # the next step reads it
            cache.add(name, data)
        return name

    def get(self, name: str) -> pa.Buffer:
        return Cache.here().get(name, lambda: self._fetch(name))

    def verify(self, name: str) -> None:
        """It would cost a transfer."""

    def map(self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        with ThreadPoolExecutor(self.threads) as threads:
            return list(threads.map(function, items))

    @contextmanager
    def in_use(self) -> Iterator[float]:
        """An object cannot be touched, so commands and `gc` take turns."""
        with hold_lease(self.root / "active", exclusive=False):
            with hold_lock(self.root / "gc.lock"):
                began = time.time()
            yield began

    def in_use_since(self) -> float:
        with hold_lease(self.root / "active", exclusive=False) as lease:
            if lease.rivals():
                raise BusyError(
                    f"A command is at work on {self.root}, or was killed in the last {SECONDS:.0f} seconds. "
                    "In an object store, `gc` runs alone."
                )
        return math.inf

    def _fetch(self, name: str) -> bytes:
        for _ in range(3):  # the transfer may be at fault
            try:
                data = self.path(name).read_bytes()
            except FileNotFoundError:
                raise CorruptFileError(f"{self.path(name)} is missing. {_REBUILD}") from None
            if digest(data) == name:
                return data
        raise self._damaged(name)


@contextmanager
def report_disk_full(store: Store) -> Iterator[None]:
    """Libraries in Rust report a full disk in words only."""
    try:
        yield
    except Exception as error:
        cause = next((text for text in map(os.strerror, _FULL) if text in str(error)), None)
        if cause is None or isinstance(error, HeadraceError):
            raise
        raise HeadraceError(
            f"Cannot write to the store {store.local}: {cause}. Nothing is damaged. Make room, as with "
            "`headrace gc`, and the same command continues."
        ) from None
