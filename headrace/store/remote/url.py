"""`Url`, the counterpart of `pathlib.Path` for a file in an object store."""

import glob
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from headrace.errors import JobError
from headrace.store.remote.host import Action, get_host

T = TypeVar("T")

MARKER_FILE = ".complete.json"
"""The file that marks a folder as complete. See `headrace.store.remote.folders`."""


@dataclass(frozen=True, order=True)
class Url:
    """An address in an `fsspec` file system, with the part of `Path`'s interface that a store uses.

    Every request waits out a short outage, and raises as `Host.request` describes.
    """

    address: str
    """The full URL, without a trailing slash."""

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.address}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.address)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> "Url":
        return Url(posixpath.dirname(self.address))

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "Url":
        return self.with_name(self.stem + suffix)

    def exists(self) -> bool:
        """Return whether this is a file, or a complete folder: one that has its marker file."""
        entry_type = self.info().get("type")
        return entry_type == "file" or (entry_type == "directory" and (self / MARKER_FILE).exists())

    def is_dir(self) -> bool:
        """Return whether this is a folder, complete or not."""
        return self.info().get("type") == "directory"

    def info(self) -> dict[str, Any]:
        """Return the `fsspec` metadata, such as `type` and `size`, or an empty dict if nothing is here."""
        with suppress(FileNotFoundError):
            return dict(self._request(lambda fs, path: fs.info(path)))
        return {}

    def modified_time(self) -> float:
        """Return a file's modification time as a Unix timestamp, by the store's clock."""
        return float(self._request(lambda fs, path: fs.modified(path)).timestamp())

    def read_bytes(self) -> bytes:
        return bytes(self._request(lambda fs, path: fs.cat_file(path)))

    def write_bytes(self, data: bytes | memoryview) -> None:
        self._write(lambda fs, path: fs.pipe_file(path, bytes(data)))

    def upload(self, file: Path) -> None:
        """Copy a local file to this address."""
        self._write(lambda fs, path: fs.put_file(str(file), path))

    def download(self, file: Path) -> None:
        """Copy the file at this address to a local path, and create that path's parents."""
        file.parent.mkdir(parents=True, exist_ok=True)
        self._request(lambda fs, path: fs.get_file(path, str(file)))

    def unlink(self, missing_ok: bool = True) -> None:
        """Delete the file. `missing_ok` is ignored, because an object store does not report a missing one."""
        with suppress(FileNotFoundError):
            self._request(lambda fs, path: fs.rm_file(path), "delete")

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Yield the paths that match, and list only the levels that have a wildcard. `**` acts as `*`."""
        first, _, rest = pattern.rstrip("/").partition("/")
        if glob.has_magic(first):
            matches = [self / name for name in self._list_names() if fnmatchcase(name, first)]
        else:
            matches = [self / first] if rest or (self / first).exists() else []
        for match in matches:
            if rest:
                yield from match.glob(rest)
            else:
                yield match

    def list_files(self) -> dict[str, dict[str, Any]]:
        """Return the `info` of every file under this folder, at any depth, by relative path."""

        def find(fs: Any, path: str) -> dict[str, dict[str, Any]]:
            entries = fs.find(path, detail=True).items()
            return {
                name[len(path) + 1 :]: info
                for name, info in sorted(entries)
                if name.startswith(f"{path}/") and not name.endswith("/")
            }

        with suppress(FileNotFoundError):
            return self._request(find)
        return {}

    def _list_names(self) -> list[str]:
        """Return the sorted names of this folder's direct children."""

        def list_names(fs: Any, path: str) -> list[str]:
            children = {name.rstrip("/") for name in fs.ls(path, detail=False)} - {path}
            return sorted(map(posixpath.basename, children))

        with suppress(FileNotFoundError, NotADirectoryError):
            return self._request(list_names)
        return []

    def _write(self, write: Callable[[Any, str], object]) -> None:
        """Run a request that writes this file, after creating its parents if the file system needs them."""

        def write_with_parents(fs: Any, path: str) -> None:
            # The asynchronous file systems are object stores, where `makedirs` would create a bucket.
            if not fs.async_impl:
                fs.makedirs(posixpath.dirname(path), exist_ok=True)
            write(fs, path)

        try:
            self._request(write_with_parents, "write")
        except FileNotFoundError as error:
            raise JobError(f"Cannot write {self}: {error}. Create its bucket first.") from None

    def _request(self, operation: Callable[[Any, str], T], action: Action = "read") -> T:
        return get_host(self.address).request(self.address, operation, action)
