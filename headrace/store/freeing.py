"""Deletes files and folders for `gc`, unless a running command has touched them."""

import math
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from headrace.store.paths import StorePath, modified_time, remove_folder
from headrace.store.remote.url import Url


def free_path(path: StorePath, cutoff: float, *, is_dry_run: bool) -> list[int] | None:
    """Delete a file or folder. Return the sizes freed, or None if it is missing or touched since `cutoff`."""
    if is_touched_since(path, cutoff):
        return None
    if isinstance(path, Path):
        return _free_local(path, cutoff, is_dry_run=is_dry_run)
    return _free_remote(path, is_dry_run=is_dry_run)


def empty_trash(folder: Path) -> None:
    """Finish the deletions under a folder that a killed process had begun."""
    for trash in list(folder.rglob(".*.trash")):
        _delete(trash)


def is_touched_since(path: StorePath, cutoff: float) -> bool:
    return math.isfinite(cutoff) and touch_time(path) >= cutoff


def touch_time(path: StorePath) -> float:
    """Return when a path was last touched. A missing one gives infinity, so that it is left alone."""
    try:
        return modified_time(path)
    except FileNotFoundError:
        return math.inf


def _free_local(path: Path, cutoff: float, *, is_dry_run: bool) -> list[int] | None:
    """Delete a local file or folder. Return the sizes of its files, or None if it is missing or in use.

    It is first renamed and then checked again. A command that touched it before the rename gets it back, and
    one that comes later finds it missing.
    """
    if not path.exists():
        return None
    contents = path.rglob("*") if path.is_dir() else [path]
    sizes = [file.lstat().st_size for file in contents if not file.is_dir()]
    if is_dry_run:
        return sizes
    trash = path.with_name(f".{uuid.uuid4().hex}.trash")  # no new folder is made, since the disk may be full
    path.rename(trash)
    if is_touched_since(trash, cutoff):
        with suppress(OSError):  # the command has already created it again
            trash.rename(path)
        return None
    _delete(trash)
    return sizes


def _free_remote(path: Url, *, is_dry_run: bool) -> list[int] | None:
    """Delete a file or folder in an object store. Return the sizes of its files, or None if it has none."""
    info = path.info()
    is_file = info.get("type") == "file"
    sizes = [file["size"] for file in ([info] if is_file else path.list_files().values())]
    if not is_dry_run:
        if is_file:
            path.unlink()
        else:
            remove_folder(path)
    return sizes or None


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
