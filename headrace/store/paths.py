"""File operations that give the same guarantees on a local `Path` and on a `Url` in an object store."""

import os
import re
import shutil
import uuid
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path

from headrace.errors import JobError
from headrace.store import local
from headrace.store.hashing import digest
from headrace.store.remote import folders
from headrace.store.remote.lease import check_leases, hold_lease
from headrace.store.remote.url import Url
from headrace.strings.urls import redact, scheme

StorePath = Path | Url
"""A file or folder in a store, local or remote."""

DEFAULT_STORE = ".headrace"
"""The name of the folder beside a job file that is its store, unless `--store` names another."""

# Matches typos such as `s3//a` and `s3:/a`, which would otherwise pass for local folders. It also matches
# `s3:///store`, which is what `s3://$BUCKET/store` gives when the variable is not set.
_MALFORMED_URL = re.compile(r"(s3a?|gc?s|az|abfss?)(//|:(?!//[^/]))", re.IGNORECASE)


def to_store_path(location: str | StorePath) -> StorePath:
    """Parse a location as a `Url` if it has a scheme other than `file`, and otherwise as an absolute path."""
    text = str(location).removeprefix("file://")
    if match := _MALFORMED_URL.match(text):
        raise JobError(
            f"'{redact(text)}' is no address. Write {match[1]}://BUCKET/PATH, or ./ before a folder."
        )
    return Url(text.rstrip("/")) if scheme(text) else Path(text).expanduser().resolve()


def sorted_glob(folder: StorePath, pattern: str) -> list[StorePath]:
    """Return the paths under `folder` that match `pattern`, sorted as text."""
    return sorted(chain[StorePath](folder.glob(pattern)), key=str)


def hold_lock(path: StorePath, *, if_busy: str | None = None) -> AbstractContextManager[object]:
    """Hold an exclusive lock for a `with` block. The lock of a process that dies is released.

    Wait for the lock or, if `if_busy` is given, raise `BusyError` with that message.
    """
    return hold_lease(path, if_busy=if_busy) if isinstance(path, Url) else local.file_lock(path, if_busy)


def touch(path: StorePath) -> None:
    """Mark a path as in use, so that a concurrent `gc` keeps it.

    This does nothing in an object store, where `gc` never runs beside another command.
    """
    if isinstance(path, Path):
        local.touch(path)


def modified_time(path: StorePath) -> float:
    """Return a path's modification time. A folder in an object store has that of its newest file."""
    if isinstance(path, Path):
        return path.lstat().st_mtime
    files = [path / name for name in path.list_files()] or [path]
    return max(file.modified_time() for file in files)


def write_file(path: StorePath, data: bytes | memoryview, *, durable: bool = False) -> None:
    """Write a file atomically. Set `durable` for data that could not be rebuilt after a power cut."""
    if isinstance(path, Url):
        check_leases()
        path.write_bytes(data)
    else:
        with local.atomic_write(path, durable=durable) as temp_path:
            temp_path.write_bytes(data)


def copy_file(file: Path, path: StorePath) -> None:
    """Copy a local file to `path` atomically, without reading it all into memory."""
    if isinstance(path, Url):
        check_leases()
        path.upload(file)
    else:
        with local.atomic_write(path) as temp_path:
            shutil.copyfile(file, temp_path)


def write_folder(path: StorePath) -> AbstractContextManager[Path]:
    """Yield an empty local folder that becomes `path` if the block succeeds. The caller must hold a lock."""
    return folders.atomic_upload(path) if isinstance(path, Url) else local.atomic_folder(path)


def remove_folder(path: StorePath) -> None:
    """Delete a folder so that, if this is interrupted, what is left does not look complete."""
    if isinstance(path, Url):
        folders.remove(path)
    else:
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.trash")))


def ensure_local_folder(folder: StorePath) -> Path:
    """Return a local path to a folder that `write_folder` wrote. A remote one is downloaded and verified."""
    return folders.download_cached(folder) if isinstance(folder, Url) else folder


def write_link(path: StorePath, relative_target: str) -> None:
    """Make `path` a link to a folder, atomically, so that a reader sees the old target or the new one."""
    if isinstance(path, Url):
        check_leases()
        folders.write_link(path, relative_target)
    else:
        with local.atomic_write(path) as temp_path:
            os.symlink(relative_target, temp_path)
        local.fsync(path.parent)


def resolve_link(folder: StorePath) -> StorePath:
    """Return the folder that a link points to. A folder that is not a link resolves to itself."""
    return folders.resolve_link(folder) if isinstance(folder, Url) else folder.resolve()


def job_folder(store_root: StorePath, job_name: str) -> StorePath:
    """Return a job's folder in a store. A name that is unsafe for a folder is simplified, and gets a hash."""
    name = re.sub(r"[^\w-]+", "-", job_name)[:80]
    return store_root / "jobs" / (name if name == job_name else f"{name}-{digest(job_name.encode())[:6]}")
