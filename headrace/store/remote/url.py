"""An address in an `fsspec` file system, with the part of `Path`'s interface that a store uses."""

import glob
import logging
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from headrace.errors import HeadraceError, JobError
from headrace.strings.urls import scheme

T = TypeVar("T")

log = logging.getLogger(__name__)

MARKER = ".complete.json"
_OUTAGE_SECONDS = 120.0

_reached: set[str] = set()
_away: set[str] = set()


@dataclass(frozen=True, order=True)
class Url:
    address: str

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
        """A folder counts once its marker, which is written last, is there."""
        found = self.info().get("type")
        return found == "file" or (found == "directory" and (self / MARKER).exists())

    def is_dir(self) -> bool:
        return self.info().get("type") == "directory"

    def info(self) -> dict[str, Any]:
        """Empty if nothing is there."""
        with suppress(FileNotFoundError):
            return dict(self._call(lambda fs, path: fs.info(path)))
        return {}

    def modified(self) -> float:
        """By the store's own clock."""
        return float(self._call(lambda fs, path: fs.modified(path)).timestamp())

    def read_bytes(self) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path)))

    def write_bytes(self, data: bytes | memoryview) -> None:
        self._write(lambda fs, path: fs.pipe_file(path, bytes(data)))

    def upload(self, file: Path) -> None:
        self._write(lambda fs, path: fs.put_file(str(file), path))

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda fs, path: fs.get_file(path, str(file)))

    def unlink(self, missing_ok: bool = True) -> None:
        """An object store does not say whether it was there."""
        with suppress(FileNotFoundError):
            self._call(lambda fs, path: fs.rm_file(path), "delete")

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Lists only the levels that have a wildcard."""
        first, _, rest = pattern.rstrip("/").partition("/")
        if glob.has_magic(first):
            found = [self / name for name in self._names() if fnmatchcase(name, first)]
        else:
            found = [self / first] if rest or (self / first).exists() else []
        for each in found:
            yield from each.glob(rest) if rest else [each]

    def files(self) -> dict[str, dict[str, Any]]:
        """All below this folder, by relative name, with what the file system says of each."""

        def find(fs: Any, path: str) -> dict[str, dict[str, Any]]:
            found = fs.find(path, detail=True).items()
            return {
                name[len(path) + 1 :]: info
                for name, info in sorted(found)
                if name.startswith(f"{path}/") and not name.endswith("/")
            }

        with suppress(FileNotFoundError):
            return self._call(find)
        return {}

    def _names(self) -> list[str]:
        def names(fs: Any, path: str) -> list[str]:
            inside = {name.rstrip("/") for name in fs.ls(path, detail=False)} - {path}
            return sorted(map(posixpath.basename, inside))

        with suppress(FileNotFoundError, NotADirectoryError):
            return self._call(names)
        return []

    def _write(self, write: Callable[[Any, str], object]) -> None:
        def within_folder(fs: Any, path: str) -> None:
            if not fs.async_impl:  # only object stores have no folders, and there this would make a bucket
                fs.makedirs(posixpath.dirname(path), exist_ok=True)
            write(fs, path)

        try:
            self._call(within_folder, "write")
        except FileNotFoundError as error:
            raise JobError(f"Cannot write {self}: {error}. Create its bucket first.") from None

    def _call(self, operation: Callable[[Any, str], T], action: str = "read") -> T:
        """Waits out an outage. An address that has never answered is more likely wrong, so it fails soon."""
        host = "/".join(self.address.split("/")[:3])
        fs, pause, began = _file_system(host, os.getpid()), 0.25, time.monotonic()
        while True:
            try:
                result = operation(fs, fs._strip_protocol(self.address))
                _reached.add(host)
                if host in _away:
                    _away.discard(host)
                    log.info("%s answers again.", host)
                return result
            except (FileNotFoundError, NotADirectoryError, MemoryError):
                raise
            except Exception as error:
                cause = str(error).rstrip(".") or type(error).__name__
                if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                    raise JobError(
                        f"{host} refuses access: {cause}. Check the bucket's name, and that the credentials "
                        f"may {action} there."
                    ) from None
                if isinstance(error, ValueError) and host not in _reached:  # as for a malformed endpoint
                    raise JobError(
                        f"Cannot open {host}: {cause}. Check its settings in the environment."
                    ) from None
                if time.monotonic() - began >= (_OUTAGE_SECONDS if host in _reached else _OUTAGE_SECONDS / 8):
                    raise HeadraceError(f"Cannot reach {self}: {cause}") from None
                if host not in _away:
                    _away.add(host)
                    log.warning("%s does not answer, and is tried again: %s", host, cause)
                time.sleep(pause)
                pause = min(2 * pause, 4)


@cache
def _file_system(host: str, _process: int) -> Any:
    """One for each process, since a connection does not survive a fork."""
    import fsspec

    try:
        return fsspec.url_to_fs(host, use_listings_cache=False, skip_instance_cache=True)[0]
    except ImportError as error:
        hint = "Install Headrace with its `s3` extra" if scheme(host) == "s3" else error
        raise JobError(f"{host} needs a package that is not installed. {hint}.") from None
    except (ValueError, TypeError) as error:
        raise JobError(f"{host} is no address that `fsspec` can open: {error}.") from None
