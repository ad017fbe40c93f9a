"""Whole folders in an object store. A marker with the files' digests is written last, and removed first."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec

from headrace.errors import CorruptFileError
from headrace.store.hashing import digest, digest_file
from headrace.store.local import atomic_folder, file_lock, touch
from headrace.store.remote.cache import cache_folder
from headrace.store.remote.lease import check_leases
from headrace.store.remote.url import MARKER, Url
from headrace.store.versions import Versioned, read_versioned

_KEPT = 4
_AT_ONCE = 8


class _Marker(Versioned):
    digests: dict[str, str] = msgspec.field(default_factory=dict)
    link: str | None = None
    """In place of files: the folder that this one stands for, relative to its parent."""


@contextmanager
def scratch() -> Iterator[Path]:
    """Beside the cache, since /tmp is often too small for a checkpoint."""
    parent = cache_folder() / "scratch"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


@contextmanager
def uploading(folder: Url) -> Iterator[Path]:
    with scratch() as draft:
        yield draft
        names = [path.relative_to(draft).as_posix() for path in sorted(draft.rglob("*")) if path.is_file()]
        check_leases()
        remove(folder)
        _each(lambda name: (folder / name).upload(draft / name), names)
        check_leases()
        marker = _Marker({name: digest_file(draft / name) for name in names})
        (folder / MARKER).write_bytes(msgspec.json.encode(marker))


def remove(folder: Url) -> None:
    names = folder.files()
    _each(lambda name: (folder / name).unlink(), [name for name in names if name.endswith(MARKER)])
    _each(lambda name: (folder / name).unlink(), names)


def link(folder: Url, relative: str) -> None:
    (folder / MARKER).write_bytes(msgspec.json.encode(_Marker(link=relative)))


def resolve(folder: Url) -> Url:
    relative = read_versioned(folder / MARKER, _Marker).link
    target = folder.parent if relative else folder
    for name in relative.split("/") if relative else ():
        target = target.parent if name == ".." else target / name
    return target


def local_copy(folder: Url) -> Path:
    """Verified. The few that were used last are kept."""
    folder = resolve(folder)
    digests = read_versioned(folder / MARKER, _Marker).digests
    copy = cache_folder() / "folders" / digest(msgspec.json.encode(digests))
    with file_lock(cache_folder() / "locks" / "folders"):
        if not touch(copy):
            for old in sorted(copy.parent.glob("*"), key=lambda path: path.stat().st_mtime)[: 1 - _KEPT]:
                shutil.rmtree(old.rename(old.with_name(".old")))
            with atomic_folder(copy) as draft:
                _each(lambda name: _fetch(folder, name, draft, digests[name]), digests)
    return copy


def _fetch(folder: Url, name: str, draft: Path, expected: str) -> None:
    if not (draft / name).resolve().is_relative_to(draft.resolve()):
        raise CorruptFileError(f"{folder} lists the file {name}, which lies outside it.")
    try:
        (folder / name).download(draft / name)
    except FileNotFoundError:
        raise CorruptFileError(f"{folder / name} is missing.") from None
    if digest_file(draft / name) != expected:
        raise CorruptFileError(f"{folder / name} does not match its digest.")


def _each(function: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(function, names))
