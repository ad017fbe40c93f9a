"""A place in a store is a `Path` or a `Url`. These functions give both the same guarantees."""

import os
import re
import shutil
import uuid
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path

from headrace.errors import JobError
from headrace.store import local
from headrace.store.remote import folders
from headrace.store.remote.lease import check_leases, hold_lease
from headrace.store.remote.url import Url
from headrace.strings.urls import redact, scheme

StorePath = Path | Url

# These would pass for folders. The last is what `s3://$BUCKET/store` gives where the variable is not set.
_MISTYPED = re.compile(r"(s3a?|gc?s|az|abfss?)(//|:(?!//[^/]))", re.IGNORECASE)


def to_store_path(location: str | StorePath) -> StorePath:
    text = str(location).removeprefix("file://")
    if found := _MISTYPED.match(text):
        raise JobError(
            f"'{redact(text)}' is no address. Write {found[1]}://BUCKET/PATH, or ./ before a folder."
        )
    return Url(text.rstrip("/")) if scheme(text) else Path(text).expanduser().resolve()


def sorted_glob(folder: StorePath, pattern: str) -> list[StorePath]:
    return sorted(chain[StorePath](folder.glob(pattern)), key=str)


def hold_lock(path: StorePath, *, if_busy: str | None = None) -> AbstractContextManager[object]:
    """Waits for the lock or, given `if_busy`, raises `BusyError` with it. A lock ends with its holder."""
    return hold_lease(path, if_busy=if_busy) if isinstance(path, Url) else local.file_lock(path, if_busy)


def touch(path: StorePath) -> None:
    """Tells `gc` that it is in use. In an object store `gc` runs alone, and need not be told."""
    if isinstance(path, Path):
        local.touch(path)


def modified_time(path: StorePath) -> float:
    """For a folder in an object store, that of its newest file."""
    if isinstance(path, Path):
        return path.lstat().st_mtime
    return max(each.modified() for each in [path / name for name in path.files()] or [path])


def write_file(path: StorePath, data: bytes | memoryview, *, durable: bool = False) -> None:
    """Writes all of `data` or nothing. `durable` is for what cannot be rebuilt after a power cut."""
    if isinstance(path, Url):
        check_leases()
        path.write_bytes(data)
    else:
        with local.atomic_write(path, durable=durable) as draft:
            draft.write_bytes(data)


def copy_file(file: Path, path: StorePath) -> None:
    """As `write_file`, for what may not fit in memory."""
    if isinstance(path, Url):
        check_leases()
        path.upload(file)
    else:
        with local.atomic_write(path) as draft:
            shutil.copyfile(file, draft)


def write_folder(path: StorePath) -> AbstractContextManager[Path]:
    """Yields an empty local folder that becomes `path` once the block ends well. The caller holds a lock."""
    return folders.uploading(path) if isinstance(path, Url) else local.atomic_folder(path)


def remove_folder(path: StorePath) -> None:
    """It stops counting as whole before any of its files goes."""
    if isinstance(path, Url):
        folders.remove(path)
    else:
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.trash")))


def local_folder(folder: StorePath) -> Path:
    """A folder that `writing_folder` wrote, or a verified copy of it."""
    return folders.local_copy(folder) if isinstance(folder, Url) else folder


def write_link(path: StorePath, relative: str) -> None:
    """Points `path` at a folder, in one step, so that a reader sees the old folder or the new one."""
    if isinstance(path, Url):
        check_leases()
        folders.link(path, relative)
    else:
        with local.atomic_write(path) as draft:
            os.symlink(relative, draft)
        local.fsync(path.parent)


def resolve_link(folder: StorePath) -> StorePath:
    """Where a link leads."""
    return folders.resolve(folder) if isinstance(folder, Url) else folder.resolve()
