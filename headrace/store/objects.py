"""The store: objects named by the digest of their content, and a cache of which inputs gave which objects."""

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
from headrace.store.remote.cache import ObjectCache, cache_folder
from headrace.store.remote.lease import LEASE_SECONDS, hold_lease
from headrace.store.remote.url import Url
from headrace.strings.urls import redact, strip_passwords

S = TypeVar("S")
T = TypeVar("T")

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_FETCH_ATTEMPTS = 3
_REBUILD_HINT = "Prepare the job again to rebuild it."


@dataclass(frozen=True)
class Store:
    """A content-addressed store in a local folder. `RemoteStore` keeps the same layout in an object store.

    An *object* is an immutable file whose name is the digest of its content. A name therefore means the same
    bytes on every machine, and can stand for them in a recipe or a cache key:

        name = store.put(vocabulary_path.read_bytes())  # in `Kind.resolve`
        vocabulary = bytes(store.get(name))  # in any worker or rank

    Writes are atomic, and `get` verifies what it reads. Any number of threads and processes may share a
    store, and it can be pickled. `headrace gc` keeps the objects that are named in a manifest that it keeps.

    `put` and `get` are stable for plugins. The other members are the engine's, and may change.
    docs/reference/formats.md lists the folders.
    """

    root: StorePath
    """The store's top folder."""
    is_remote: ClassVar[bool] = False
    """Whether it is an object store, in which every request is slow."""
    max_concurrent_reads: ClassVar[int] = 2
    """How many reads are worth running concurrently."""

    @staticmethod
    def at(root: StorePath) -> "Store":
        """Return the local or remote store at `root`, without creating or checking anything."""
        return RemoteStore(root) if isinstance(root, Url) else Store(root)

    @staticmethod
    def create(location: str | StorePath) -> "Store":
        """Return the store at a path or URL that a user gave, and create its folder if it is local."""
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
        """The local folder for what only this machine needs, such as downloads."""
        assert isinstance(self.root, Path)
        return self.root

    @property
    def scratch(self) -> Path:
        """The local folder for temporary files. The caller creates it."""
        return self.local / "scratch"

    def path(self, name: str) -> StorePath:
        """Return where an object is stored, whether or not it exists."""
        return self.root / "objects" / name[:2] / name

    def local_path(self, name: str, *, pin: bool = False) -> Path:
        """Return a local path to an object, for a library that cannot read from memory.

        In a remote store the file is a cached copy, which may be evicted later unless `pin` is set.
        """
        return self.local / "objects" / name[:2] / name

    def has(self, name: str) -> bool:
        """Return whether an object exists, and mark it as in use so that a concurrent `gc` keeps it."""
        return local.touch(self.local_path(name))

    def put(self, data: bytes | memoryview) -> str:
        """Store `data` unless it is there already, and return its name: 32 hexadecimal digits."""
        name = digest(data)
        if not self.has(name):
            write_file(self.path(name), data)
        return name

    def get(self, name: str) -> pa.Buffer:
        """Return the verified content of the object that `put` named, as a read-only buffer.

        The buffer is memory-mapped, and `bytes(buffer)` copies it. A missing or corrupt object raises
        `CorruptFileError`. A corrupt one is also deleted, so that the next `prepare` builds it again.
        """
        try:
            data = local.memory_map(self.local_path(name))
        except FileNotFoundError:
            raise CorruptFileError(f"{self.path(name)} is missing. {_REBUILD_HINT}") from None
        if digest(memoryview(data).cast("B")) != name:
            raise self._discard_corrupt(name)
        return data

    def verify(self, name: str) -> None:
        """Check an object early, where that is cheap, and raise as `get` does. Readers still verify it."""
        self.get(name)

    def remove_corrupt(self) -> None:
        """Verify every local object and delete the corrupt ones.

        All are checked, because a power cut usually damages several.
        """
        for path in self.local.glob("objects/*/[!.]*"):
            with suppress(CorruptFileError):
                self.verify(path.name)

    def map(self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        """Map a function that makes small requests over `items`. A remote store runs it in threads."""
        return list(map(function, items))

    def put_value(self, value: object) -> str:
        """Store a value as a MessagePack object, and return its name."""
        return self.put(msgspec.msgpack.encode(value))

    def get_value(self, name: str, value_type: type[T]) -> T:
        """Return a value that `put_value` stored."""
        return msgspec.msgpack.decode(self.get(name), type=value_type)

    def cache_put(self, key: str, value: object) -> None:
        """Save a small result as JSON, under a `key` that is the digest of its inputs."""
        write_file(self._cache_path(key), msgspec.json.encode(value))

    def cache_get(self, key: str, value_type: type[T]) -> T | None:
        """Return what `cache_put` saved under `key`, or None. The objects that it names may be gone."""
        try:
            return msgspec.json.decode(self._cache_path(key).read_bytes(), type=value_type)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave an empty file
            return None

    @contextmanager
    def protect_from_gc(self) -> Iterator[float]:
        """Protect a running command's files from `gc`, and yield the time at which the protection began.

        While the block runs, `gc` frees nothing that has been written or touched since that time.
        """
        marker = self.local / "active" / uuid.uuid4().hex
        with hold_lock(marker):
            try:
                yield marker.stat().st_mtime
            finally:
                marker.unlink(missing_ok=True)

    def in_use_since(self) -> float:
        """Return when the oldest running command began, or the present time if none is running.

        `gc` calls this while it holds its lock, and keeps every file that is newer.
        """
        with self.protect_from_gc() as oldest:
            for marker in filter(local.is_locked, self.local.glob("active/*")):
                with suppress(FileNotFoundError):
                    oldest = min(oldest, marker.stat().st_mtime)
        return oldest

    def check_idle(self) -> None:
        """Raise `BusyError` if a command is inside `protect_from_gc`."""
        if any(map(local.is_locked, self.local.glob("active/*"))):
            raise BusyError(f"Another command is at work on {self.root}.")

    def drop_stale_copies(self) -> None:
        """Delete this machine's copies of the objects that the store no longer has."""

    def _cache_path(self, key: str) -> StorePath:
        return self.root / "memo" / key[:2] / key

    def _discard_corrupt(self, name: str) -> CorruptFileError:
        """Delete a corrupt object, and return the error for the caller to raise."""
        self.path(name).unlink(missing_ok=True)
        return CorruptFileError(f"{self.path(name)} was corrupt, and is removed. {_REBUILD_HINT}")


@dataclass(frozen=True)
class RemoteStore(Store):
    """A store at an `fsspec` URL, such as an S3 bucket. Objects are read through this machine's cache."""

    root: Url
    is_remote: ClassVar[bool] = True
    max_concurrent_reads: ClassVar[int] = 16

    @property
    def local(self) -> Path:
        return cache_folder() / "stores" / digest(str(self.root).encode())

    def local_path(self, name: str, *, pin: bool = False) -> Path:
        data = self.get(name)
        cached_path = ObjectCache.from_environment().path(name)
        if not pin and cached_path.exists():
            return cached_path
        pinned_path = self.local / "files" / name  # outside the objects that the cache evicts
        write_file(pinned_path, memoryview(data).cast("B"))
        return pinned_path

    def has(self, name: str) -> bool:
        return self.path(name).exists()

    def put(self, data: bytes | memoryview) -> str:
        name = super().put(data)
        # The next step reads the object, so a local copy saves a download.
        cache = ObjectCache.from_environment()
        is_cached = local.touch(cache.path(name))
        if not is_cached:
            cache.add(name, data)
        return name

    def get(self, name: str) -> pa.Buffer:
        return ObjectCache.from_environment().get(name, lambda: self._fetch(name))

    def verify(self, name: str) -> None:
        """Do nothing, because checking an object early would cost a download."""

    def map(self, function: Callable[[S], T], items: Iterable[S]) -> list[T]:
        with ThreadPoolExecutor(self.max_concurrent_reads) as executor:
            return list(executor.map(function, items))

    @contextmanager
    def protect_from_gc(self) -> Iterator[float]:
        """Wait for a running `gc`, and keep it out until the block ends.

        A remote object cannot be touched to mark it as in use, so commands and `gc` take turns.
        """
        with hold_lease(self.root / "active", exclusive=False):
            with hold_lock(self.root / "gc.lock"):
                start_time = time.time()
            yield start_time

    def in_use_since(self) -> float:
        """Return infinity, since nothing is in use, or raise `BusyError` if a command is running."""
        with hold_lease(self.root / "active", exclusive=False) as lease:
            competitors = lease.poll_competitors()
            if competitors:
                raise BusyError(
                    f"A command is at work on {self.root}, or was killed in the last {LEASE_SECONDS:.0f} "
                    "seconds. In an object store, `gc` runs alone."
                )
        return math.inf

    def check_idle(self) -> None:
        self.in_use_since()

    def drop_stale_copies(self) -> None:
        names = {name.rpartition("/")[2] for name in (self.root / "objects").list_files()}
        ObjectCache.from_environment().keep_only(names)
        for pinned in self.local.glob("files/*"):
            if pinned.name not in names:
                pinned.unlink()

    def _fetch(self, name: str) -> bytes:
        """Download and verify an object. A mismatch is retried, since the transfer may have caused it."""
        for _ in range(_MAX_FETCH_ATTEMPTS):
            try:
                data = self.path(name).read_bytes()
            except FileNotFoundError:
                raise CorruptFileError(f"{self.path(name)} is missing. {_REBUILD_HINT}") from None
            if digest(data) == name:
                return data
        raise self._discard_corrupt(name)


@contextmanager
def report_disk_full(store: Store) -> Iterator[None]:
    """Turn an error that a full disk caused into a `HeadraceError` that says what to do.

    The cause is found in the error's text, because libraries written in Rust raise no `OSError` for it.
    """
    try:
        yield
    except Exception as error:
        cause = next((text for text in map(os.strerror, _DISK_FULL_ERRNOS) if text in str(error)), None)
        if cause is None or isinstance(error, HeadraceError):
            raise
        raise HeadraceError(
            f"Cannot write to the store {store.local}: {cause}. Nothing is corrupt. Make room, as with "
            "`headrace gc`, and the same command continues."
        ) from None
