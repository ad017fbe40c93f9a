"""The store: files named by their content, and a memo of which inputs gave which files.

Everything appears by a rename, so whatever a killed process leaves behind is never taken as complete.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import pyarrow as pa

from headrace.digests import digest
from headrace.errors import HeadraceError, JobError
from headrace.locks import locked

T = TypeVar("T")

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DamagedError(HeadraceError):
    """A stored file is missing, or does not match its digest. Only an earlier step can build it again."""

    retry = False


@dataclass(frozen=True)
class Store:
    root: Path

    @classmethod
    def create(cls, location: str | Path) -> "Store":
        if "://" in str(location):
            raise JobError(f"The store must be a local folder, not {location}.")
        root = Path(location).expanduser().resolve()
        try:
            if not root.is_dir():
                root.mkdir(parents=True, exist_ok=True)
                (root / ".gitignore").write_text("*\n")
        except OSError as error:
            raise JobError(f"Cannot create the store {root}: {error.strerror}.") from None
        return cls(root)

    def path(self, name: str) -> Path:
        return self.root / "objects" / name[:2] / name

    def has(self, name: str) -> bool:
        """Also marks it as in use."""
        return touch(self.path(name))

    @contextmanager
    def in_use(self) -> Iterator[float]:
        """While this lasts, `gc` frees nothing that has been touched since the time that it yields."""
        marker = self.root / "active" / uuid.uuid4().hex
        with locked(marker):
            try:
                yield marker.stat().st_mtime
            finally:
                marker.unlink(missing_ok=True)

    def put(self, data: bytes | memoryview) -> str:
        name = digest(data)
        if not self.has(name):
            write_file(self.path(name), data)
        return name

    def get(self, name: str) -> pa.Buffer:
        """Maps a file into memory and verifies it. A damaged one is removed, so that it is built again."""
        path = self.path(name)
        try:
            with pa.memory_map(str(path)) as file:
                data = file.read_buffer()
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing. Prepare the job again to rebuild it.") from None
        if digest(memoryview(data).cast("B")) != name:
            path.unlink(missing_ok=True)
            raise DamagedError(f"{path} was damaged, and is removed. Prepare the job again to rebuild it.")
        return data

    def remove_damaged(self) -> None:
        """A power cut seldom damages only one file."""
        for path in self.root.glob("objects/*/[!.]*"):
            with suppress(DamagedError):
                self.get(path.name)

    def put_value(self, value: object) -> str:
        return self.put(msgspec.msgpack.encode(value))

    def get_value(self, name: str, shape: type[T]) -> T:
        return msgspec.msgpack.decode(self.get(name), type=shape)

    def remember(self, key: str, value: object) -> None:
        write_file(self._memo(key), msgspec.json.encode(value))

    def recall(self, key: str, shape: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self._memo(key).read_bytes(), type=shape)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave an empty file
            return None

    def _memo(self, key: str) -> Path:
        return self.root / "memo" / key[:2] / key


class Versioned(msgspec.Struct, kw_only=True):
    """The base of the small JSON files that are kept for good."""

    format: int = 1


V = TypeVar("V", bound=Versioned)


def read_versioned(path: Path, shape: type[V]) -> V:
    try:
        data = path.read_bytes()
        check_format(str(path), msgspec.json.decode(data, type=Versioned).format, 1)
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise JobError(f"{path} is damaged ({error}). Restore it from a copy, or remove it.") from None


@contextmanager
def saying_when_full(store: Store) -> Iterator[None]:
    """Libraries in Rust report a full disk in words only."""
    try:
        yield
    except Exception as error:
        cause = next((text for text in map(os.strerror, _FULL) if text in str(error)), None)
        if cause is None or isinstance(error, HeadraceError):
            raise
        raise HeadraceError(
            f"Cannot write to the store {store.root}: {cause}. Nothing is damaged. Make room, as with "
            "`headrace gc`, and the same command continues."
        ) from None


def touch(path: Path) -> bool:
    """Says whether it exists."""
    try:
        os.utime(path)
    except OSError:  # it may also be another user's
        return path.exists()
    return True


def write_file(path: Path, data: bytes | memoryview, *, durable: bool = False) -> None:
    """Writes all of `data` or nothing. `durable` is for what cannot be rebuilt after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `path` once the block ends well. The caller holds a lock."""
    draft = path.with_name(f".{path.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_format(what: str, found: object, supported: int) -> None:
    if found != supported:
        raise JobError(f"{what} has format version {found}, but this Headrace reads version {supported}.")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
