"""Atomic folders and links in an object store, which has neither renames nor symbolic links.

A folder counts as complete only while it has a marker file, which lists the digests of its other files. The
marker is written last and deleted first. A link is a folder whose marker names another folder.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from headrace.errors import CorruptFileError
from headrace.store.hashing import digest, digest_file
from headrace.store.local import atomic_folder, file_lock, touch
from headrace.store.remote.cache import cache_folder
from headrace.store.remote.lease import check_leases
from headrace.store.remote.url import MARKER_FILE, Url
from headrace.store.versions import Versioned, read_versioned

_MAX_CACHED_FOLDERS = 4
_MAX_CONCURRENT_REQUESTS = 8


class _Marker(Versioned):
    """The content of a folder's marker file."""

    digests: dict[str, str] = msgspec.field(default_factory=dict)
    """The digest of each file, by its path within the folder."""
    link: str | None = None
    """For a link, its target, relative to the link's parent."""


@contextmanager
def atomic_upload(folder: Url) -> Iterator[Path]:
    """Yield an empty local folder. If the block succeeds, replace `folder` with its files."""
    with _temporary_folder() as temp_folder:
        yield temp_folder
        files = [path for path in sorted(temp_folder.rglob("*")) if path.is_file()]
        names = [path.relative_to(temp_folder).as_posix() for path in files]
        check_leases()
        remove(folder)
        _run_in_threads(lambda name: (folder / name).upload(temp_folder / name), names)
        check_leases()
        marker = _Marker({name: digest_file(temp_folder / name) for name in names})
        (folder / MARKER_FILE).write_bytes(msgspec.json.encode(marker))


def remove(folder: Url) -> None:
    """Delete a folder, starting with its marker and those of the folders inside it."""
    names = folder.list_files()
    _run_in_threads(lambda name: (folder / name).unlink(), [n for n in names if n.endswith(MARKER_FILE)])
    _run_in_threads(lambda name: (folder / name).unlink(), names)


def write_link(folder: Url, relative_target: str) -> None:
    """Make `folder` a link to a folder that is given relative to its parent."""
    (folder / MARKER_FILE).write_bytes(msgspec.json.encode(_Marker(link=relative_target)))


def resolve_link(folder: Url) -> Url:
    """Return the folder that a link points to, or `folder` itself if it is not a link."""
    relative_target = read_versioned(folder / MARKER_FILE, _Marker).link
    if not relative_target:
        return folder
    target = folder.parent
    for name in relative_target.split("/"):
        target = target.parent if name == ".." else target / name
    return target


def download_cached(folder: Url) -> Path:
    """Return a local copy of a folder, which is downloaded and verified unless it is cached.

    Copies are named by their content, and only the `_MAX_CACHED_FOLDERS` most recently used are kept.
    """
    folder = resolve_link(folder)
    digests = read_versioned(folder / MARKER_FILE, _Marker).digests
    copy = _locate_copy(digests)
    with file_lock(cache_folder() / "locks" / "folders"):
        is_cached = touch(copy)
        if not is_cached:
            oldest_first = sorted(copy.parent.glob("*"), key=lambda path: path.stat().st_mtime)
            for stale in oldest_first[: 1 - _MAX_CACHED_FOLDERS]:
                shutil.rmtree(stale.rename(stale.with_name(".old")))
            with atomic_folder(copy) as temp_folder:
                _run_in_threads(
                    lambda name: _download_file(folder, name, temp_folder, digests[name]), digests
                )
    return copy


def forget_cached(folder: Url) -> None:
    """Delete this machine's copy of a folder, if it has one."""
    with suppress(FileNotFoundError), file_lock(cache_folder() / "locks" / "folders"):
        copy = _locate_copy(read_versioned(folder / MARKER_FILE, _Marker).digests)
        shutil.rmtree(copy.rename(copy.with_name(".old")))


def _locate_copy(digests: dict[str, str]) -> Path:
    return cache_folder() / "folders" / digest(msgspec.json.encode(digests))


def _download_file(folder: Url, name: str, destination: Path, expected_digest: str) -> None:
    """Download one file of `folder` into the folder `destination`, and verify it."""
    if not (destination / name).resolve().is_relative_to(destination.resolve()):
        raise CorruptFileError(f"{folder} lists the file {name}, which lies outside it.")
    try:
        (folder / name).download(destination / name)
    except FileNotFoundError:
        raise CorruptFileError(f"{folder / name} is missing.") from None
    if digest_file(destination / name) != expected_digest:
        raise CorruptFileError(f"{folder / name} does not match its digest.")


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """Yield a temporary folder inside the cache folder, since /tmp is often too small for a checkpoint."""
    parent = cache_folder() / "scratch"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def _run_in_threads(function: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        list(executor.map(function, names))
