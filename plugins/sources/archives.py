"""Unpacks zip and tar archives into the store, once for each content."""

import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Self

from headrace.errors import JobError
from headrace.plugins.sources.formats.workbook import is_workbook
from headrace.plugins.sources.streams import File, open_bytes, too_large
from headrace.store import Store
from headrace.store.hashing import digest_file
from headrace.store.local import touch
from headrace.store.paths import hold_lock, write_folder

SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")

_SMALLEST_FILE = 512  # so that empty members count too


def is_archive(file: File) -> bool:
    with open_bytes(file) as stream:
        head = stream.read(263)
    is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and file.suffix not in (".docx", ".ods")
    if is_zip and (file.suffix == ".xlsx" or is_workbook(file)):
        return False
    return is_zip or head[257:] in (b"ustar\0", b"ustar ") or file.suffix in SUFFIXES


def unpack(archive: File, store: Store, limit: int) -> Path:
    folder = store.local / "unpacked" / digest_file(archive.path)
    with hold_lock(folder.with_suffix(".lock")):
        if not touch(folder):
            with write_folder(folder) as draft:
                try:
                    _extract(archive, draft, limit)
                except (zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError) as error:
                    raise JobError(f"{archive.name} cannot be unpacked: {error}.") from None
    return folder


def _extract(archive: File, folder: Path, limit: int) -> None:
    left = limit
    for name, content in _members(archive):
        member = PurePosixPath(name.replace("\\", "/"))
        if member.is_absolute() or ".." in member.parts or not member.parts or member.parts[0].endswith(":"):
            raise JobError(f"{archive.name} is refused: its member '{name}' points outside the archive.")
        if content is None:
            raise JobError(f"{archive.name} is refused: its member '{name}' is a link or a device.")
        try:
            (folder / member).parent.mkdir(parents=True, exist_ok=True)
            target = (folder / member).open("xb")
        except (FileExistsError, NotADirectoryError):
            raise JobError(f"{archive.name} is refused: it has two members named '{name}'.") from None
        with target:
            left -= _SMALLEST_FILE
            while left >= 0 and (block := content.read(1 << 20)):  # counts what arrives: a header can lie
                left -= target.write(block)
        if left < 0:
            raise too_large(archive.name, limit)


def _members(archive: File) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Every member but folders, with its content if it is a regular file."""
    with open_bytes(archive) as stream:
        is_zip = stream.read(2) == b"PK"
    with open_bytes(archive) as stream:
        if is_zip:
            with zipfile.ZipFile(stream) as zipped:
                for info in zipped.infolist():
                    if not info.is_dir():
                        with zipped.open(info) as content:
                            yield info.filename, None if stat.S_ISLNK(info.external_attr >> 16) else content
        else:
            with tarfile.open(fileobj=stream, mode="r|", tarinfo=_CheckedHeader) as tarred:
                for member in tarred:
                    if not member.isdir():
                        yield member.name, tarred.extractfile(member) if member.isfile() else None
            while stream.read(1 << 20):  # a compressor checks its sum at the very end
                pass


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is damaged or cut short ({error})") from None
