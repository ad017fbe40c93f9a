"""Opens a data file: decompressed, and for text as UTF-8 with plain newlines."""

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
from headrace.plugins.sources.settings import FileSettings
from headrace.shards.parts import PART_BYTES
from headrace.strings.encoding import evident_encoding, is_windows_1252

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
ENCODING_HINT = "If the file has another encoding, give the source one such as `encoding: cp1251`"


@dataclass(frozen=True)
class File:
    name: str
    """As messages and manifests show it."""
    path: Path
    top: Path | None = None
    """The folder that paths in its records must stay inside. A download has none."""

    @property
    def suffix(self) -> str:
        """The suffix that tells the format, in lower case: that of `a.jsonl.gz` is `.jsonl`."""
        name = Path(self.name.lower())
        return (name.with_suffix("") if name.suffix in _COMPRESSED_SUFFIXES else name).suffix


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    """The content says whether it is compressed, not the name. A fault in reading is a `JobError`."""
    try:
        with file.path.open("rb") as plain:
            head = plain.peek(16)
            opener = next((each for magic, each in _DECOMPRESSORS.items() if head.startswith(magic)), None)
            with opener(file.path) if opener else plain as stream:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise JobError(f"Cannot read {file.name}: {cause}.") from None


def blocks(
    file: File, settings: FileSettings, notes: Notes, *, long_lines: bool = False
) -> Iterator[tuple[int, bytes]]:
    """Yields (first line, whole lines) of about `PART_BYTES`. Appending changes only the last block.

    UTF-8 passes unchecked, so that a bad byte costs the record that holds it and not the file.
    With `long_lines`, a line may be of any length, and a block may end within it.
    """
    with open_bytes(file) as stream:
        encoding = evident_encoding(stream.read(4)) or settings.encoding
    line, size, limit, western = 1, 0, settings.max_record_bytes, False
    with open_bytes(file) as stream:
        is_utf8 = codecs.lookup(encoding or "utf-8").name.startswith("utf-8")
        reader: IO[Any] = stream if is_utf8 else io.TextIOWrapper(stream, encoding, newline="\n")
        try:
            while block := reader.read(PART_BYTES) + reader.readline(PART_BYTES if long_lines else limit + 1):
                if (size := size + len(block)) > settings.max_unpacked_bytes:
                    raise too_large(file.name, settings.max_unpacked_bytes)
                data = block.removeprefix(codecs.BOM_UTF8) if is_utf8 else block.encode()
                if encoding is None and not data.isascii():
                    if is_windows_1252(data):
                        notes["files read as Windows-1252; `encoding` names another"] += not western
                        data, western = data.decode("cp1252").encode(), True
                    elif not western:
                        encoding = "utf-8"
                if b"\r" in data:  # a file without any other line break is from an old Mac
                    only = line == 1 and b"\n" not in data and not long_lines
                    data = data.replace(b"\r" if only else b"\r\n", b"\n")
                breaks = np.frombuffer(data, np.uint8) == 10
                if len(data) > limit and not long_lines:
                    sizes = np.diff(np.flatnonzero(breaks), prepend=-1, append=len(data)) - 1
                    check_size(f"{file.name}:{line + int(sizes.argmax())}", int(sizes.max()), settings)
                yield line, data
                line += int(np.count_nonzero(breaks))  # quicker than `count`
        except UnicodeError as error:
            raise JobError(f"{file.name} is not valid {encoding}: {error}.") from None


def texts(file: File, found: Iterable[tuple[int, bytes]]) -> Iterator[str]:
    """Decodes blocks, for formats in which a bad byte leaves the bounds of records in doubt."""
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    try:
        for line, data in found:  # noqa: B007  (the message has it)
            yield decoder.decode(data)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise JobError(f"{file.name}:{line}: not UTF-8. {ENCODING_HINT}.") from None


def check_size(place: str, size: int, settings: FileSettings, advice: str = "") -> None:
    if size > (limit := settings.max_record_bytes):
        raise JobError(f"{place}: the record is larger than `max_record_bytes: {limit}`. Raise that{advice}.")


def too_large(name: str, limit: int) -> JobError:
    return JobError(f"{name} unpacks to more than `max_unpacked_bytes: {limit}`.")


def check_download(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise JobError(f"{name} is larger than `max_download_bytes: {limit}`. Raise that to fetch it.")
