"""Atomic writes, file locks and memory maps on a local disk.

A file or folder appears through a rename, so a killed process leaves nothing that looks complete.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from headrace.errors import BusyError


def memory_map(path: Path) -> pa.Buffer:
    """Map a file into memory, read-only. The buffer stays valid even if the file is deleted."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def touch(path: Path) -> bool:
    """Update a file's modification time where permitted, and return whether it exists. Never create it."""
    try:
        os.utime(path)
    except OSError:  # it is missing, or it belongs to another user
        return path.exists()
    return True


def fsync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    With `durable`, the content is flushed first, so that a power cut cannot leave `path` truncated.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temp_path
        if durable:
            fsync(temp_path)
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder. If the block succeeds, flush it and rename it to `path`.

    The caller must hold a lock, because the temporary folder's name is the same for every writer.
    """
    temp_folder = path.with_name(f".{path.name}.tmp")
    shutil.rmtree(temp_folder, ignore_errors=True)
    temp_folder.mkdir(parents=True)
    try:
        yield temp_folder
        for entry in (*temp_folder.rglob("*"), temp_folder):
            if entry.is_file():  # safetensors ignores the umask, and lets only the owner read
                entry.chmod(temp_folder.stat().st_mode & 0o666)
            fsync(entry)
        temp_folder.rename(path)
        fsync(path.parent)
    finally:
        shutil.rmtree(temp_folder, ignore_errors=True)


@contextmanager
def file_lock(path: Path, if_busy: str | None = None) -> Iterator[None]:
    """Hold an exclusive `flock` on `path`, which the operating system releases if the process dies.

    Wait for the lock or, if `if_busy` is given, raise `BusyError` with that message.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_busy else 0))
        except BlockingIOError:
            raise BusyError(if_busy) from None
        yield


def is_locked(path: Path) -> bool:
    """Return whether any process, this one included, holds a `file_lock` on `path`."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False
