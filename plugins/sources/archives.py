"""Safe extraction of zip and tar archives into the store, cached by the archive's content."""

import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Self

from headrace.errors import JobError
from headrace.plugins.sources.formats.workbook import is_workbook
from headrace.plugins.sources.streams import File, open_bytes, unpacked_size_error
from headrace.store import Store
from headrace.store.downloads import use_download
from headrace.store.hashing import digest_file
from headrace.store.paths import hold_lock, write_folder

_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")

_MEMBER_OVERHEAD_BYTES = 512  # counted for each member, so that many empty ones also reach the size limit


def has_archive_suffix(name: str) -> bool:
    return File(name, Path(name)).suffix in _SUFFIXES


def is_archive(file: File) -> bool:
    """Return whether a file is a zip or tar archive, by magic number or suffix. Office files are not."""
    with open_bytes(file) as stream:
        head = stream.read(263)
    is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and file.suffix not in (".docx", ".ods")
    if is_zip and (file.suffix == ".xlsx" or is_workbook(file)):
        return False
    return is_zip or head[257:] in (b"ustar\0", b"ustar ") or file.suffix in _SUFFIXES


def unpack(archive: File, store: Store, max_bytes: int) -> Path:
    """Return the folder with an archive's members, and extract them unless an earlier run has."""
    folder = store.local / "unpacked" / digest_file(archive.path)
    with hold_lock(folder.with_suffix(".lock")):
        is_cached = use_download(folder)
        if not is_cached:
            with write_folder(folder) as temporary:
                try:
                    _extract(archive, temporary, max_bytes)
                except (zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError) as error:
                    raise JobError(f"{archive.name} cannot be unpacked: {error}.") from None
    return folder


def _extract(archive: File, folder: Path, max_bytes: int) -> None:
    """Write the members into `folder`. Refuse path traversal, links, duplicates and decompression bombs."""
    remaining_bytes = max_bytes
    for name, content in _iter_members(archive):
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
            remaining_bytes -= _MEMBER_OVERHEAD_BYTES
            # The bytes are counted as they arrive, because a header can state a false size.
            while remaining_bytes >= 0 and (block := content.read(1 << 20)):
                remaining_bytes -= target.write(block)
        if remaining_bytes < 0:
            raise unpacked_size_error(archive.name, max_bytes)


def _iter_members(archive: File) -> Iterator[tuple[str, IO[bytes] | None]]:
    """Yield the name and content of every member but folders. The content of a link or device is None."""
    with open_bytes(archive) as stream:
        is_zip = stream.read(2) == b"PK"
    with open_bytes(archive) as stream:
        if is_zip:
            with zipfile.ZipFile(stream) as zip_file:
                for info in zip_file.infolist():
                    if not info.is_dir():
                        with zip_file.open(info) as content:
                            yield info.filename, None if stat.S_ISLNK(info.external_attr >> 16) else content
        else:
            with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictTarInfo) as tar_file:
                for member in tar_file:
                    if not member.isdir():
                        yield member.name, tar_file.extractfile(member) if member.isfile() else None
            while stream.read(1 << 20):  # a decompressor verifies its checksum only at the very end
                pass


class _StrictTarInfo(tarfile.TarInfo):
    """A tar header that raises if it is corrupt or missing, which `tarfile` takes for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is corrupt or truncated ({error})") from None
