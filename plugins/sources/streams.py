"""Streaming reads of a data file: decompressed, and for text transcoded to UTF-8 with LF line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from headrace.errors import JobError
from headrace.plugin import Notes
from headrace.plugins.sources.rewrites import rewritten_error
from headrace.plugins.sources.settings import FileSettings
from headrace.shards.parts import PART_BYTES
from headrace.strings.encoding import SAMPLE_BYTES, detect_encoding
from headrace.strings.file_names import to_readable_name

ENCODING_HINT = "If the file has another encoding, give the source one such as `encoding: cp1251`"

WINDOWS_1252_NOTE = "files read as Windows-1252; `encoding` names another"
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_OPENERS_BY_MAGIC: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(path.open("rb"), compression="zstd")),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


@dataclass(frozen=True)
class File:
    """A file or folder of a source, which may have been downloaded or unpacked."""

    name: str
    """The name that messages and manifests show, such as a redacted URL."""
    path: Path
    """Where it is on this machine."""
    root: Path | None = None
    """The folder that paths in its records must stay inside. A single download has none."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", to_readable_name(self.name))

    @property
    def suffix(self) -> str:
        """The lower-case suffix that names the format: `.jsonl` for `a.JSONL.gz`."""
        name = Path(self.name.lower())
        return (name.with_suffix("") if name.suffix in _COMPRESSED_SUFFIXES else name).suffix


@contextmanager
def open_bytes(file: File) -> Iterator[io.BufferedReader]:
    """Open a file for reading, and decompress it if its magic number says so, whatever its name.

    An I/O or decompression error within the `with` block becomes a `JobError`.
    """
    try:
        with file.path.open("rb") as raw:
            head = raw.peek(16)
            magic = next(filter(head.startswith, _OPENERS_BY_MAGIC), None)
            with _OPENERS_BY_MAGIC[magic](file.path) if magic else raw as stream:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is corrupt or truncated ({error})"
        raise JobError(f"Cannot read {file.name}: {cause}.") from None


def read_blocks(
    file: File, settings: FileSettings, notes: Notes, *, allow_long_lines: bool = False
) -> Iterator[tuple[int, bytes]]:
    """Yield a text file as UTF-8 in blocks of whole lines, each after the number of its first line.

    A block has about `PART_BYTES`, and appending to the file changes only the last one. UTF-8 is not
    validated here, so that a corrupt byte drops the record that holds it and not the whole file.
    With `allow_long_lines`, a line may be of any length, and a block may end within it.
    """
    with open_bytes(file) as stream:
        encoding: str | None = detect_encoding(stream.read(SAMPLE_BYTES))
    # A byte order mark or UTF-16 beats the key, so that one source can mix such files with legacy ones.
    if encoding in ("utf-8", "cp1252"):
        encoding = settings.encoding
    max_line_bytes = settings.max_record_bytes
    max_tail = PART_BYTES if allow_long_lines else max_line_bytes + 1
    line = 1
    total_size = 0
    detected = None
    with open_bytes(file) as stream:
        # A file that is emptied and then written again may look merely appended to by the time it is checked.
        min_size = file.path.stat().st_size if isinstance(getattr(stream, "raw", None), io.FileIO) else 0
        needs_transcoding = not codecs.lookup(encoding or "utf-8").name.startswith("utf-8")
        reader: IO[Any] = io.TextIOWrapper(stream, encoding, newline="\n") if needs_transcoding else stream
        try:
            while block := reader.read(PART_BYTES) + reader.readline(max_tail):
                total_size += len(block)
                if total_size > settings.max_unpacked_bytes:
                    raise unpacked_size_error(file.name, settings.max_unpacked_bytes)
                data = (block.encode() if needs_transcoding else block).removeprefix(codecs.BOM_UTF8)
                # ASCII reads the same in UTF-8 and Windows-1252, so it leaves the encoding open.
                if encoding is None and detected is None and not data.isascii():
                    # The block may end within a character, so the sample may run on past it. UTF-16 is ruled
                    # out by now, so a NUL is only padding, and its line must not be the one that decides.
                    detected = detect_encoding(data.replace(b"\0", b"") + stream.peek(3)[:3])
                    if detected == "cp1252":
                        notes[WINDOWS_1252_NOTE] += 1
                if detected == "cp1252":
                    data = data.decode(detected).encode()
                if b"\r" in data:  # classic Mac OS ends lines with CR alone
                    has_cr_endings = line == 1 and b"\n" not in data and not allow_long_lines
                    data = data.replace(b"\r" if has_cr_endings else b"\r\n", b"\n")
                is_newline = np.frombuffer(data, np.uint8) == ord("\n")
                if len(data) > max_line_bytes and not allow_long_lines:
                    sizes = np.diff(np.flatnonzero(is_newline), prepend=-1, append=len(data)) - 1
                    check_record_size(f"{file.name}:{line + int(sizes.argmax())}", int(sizes.max()), settings)
                yield line, data
                line += int(np.count_nonzero(is_newline))  # faster than `bytes.count`
            if min_size and stream.tell() < min_size:
                raise rewritten_error(file.name)
        except UnicodeError as error:
            raise JobError(
                f"{file.name} is not valid {encoding or detected}: {error}. {ENCODING_HINT}."
            ) from None


def decode_blocks(file: File, utf8_blocks: Iterable[tuple[int, bytes]]) -> Iterator[str]:
    """Yield the text of each block, and raise `JobError` at the first byte that is not UTF-8.

    This is for formats in which a corrupt byte leaves it unclear where the later records begin.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    try:
        for line, data in utf8_blocks:  # noqa: B007  (the error message uses it)
            yield decoder.decode(data)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise JobError(f"{file.name}:{line}: not UTF-8. {ENCODING_HINT}.") from None


def check_record_size(location: str, size: int, settings: FileSettings, advice: str = "") -> None:
    """Raise `JobError` if a record exceeds `max_record_bytes`. `advice` continues the last sentence."""
    limit = settings.max_record_bytes
    if size > limit:
        raise JobError(
            f"{location}: the record is larger than `max_record_bytes: {limit}`. Raise that{advice}."
        )


def check_download_size(name: str, size: int, max_bytes: int) -> None:
    """Raise `JobError` if a download exceeds `max_download_bytes`."""
    if size > max_bytes:
        raise JobError(f"{name} is larger than `max_download_bytes: {max_bytes}`. Raise that to fetch it.")


def unpacked_size_error(name: str, max_bytes: int) -> JobError:
    """Return the error for a file that exceeds `max_unpacked_bytes`."""
    return JobError(f"{name} unpacks to more than `max_unpacked_bytes: {max_bytes}`.")
