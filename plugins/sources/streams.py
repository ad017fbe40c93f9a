"""Opens a data file: decompressed, and for text as UTF-8 with plain newlines."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from headrace.errors import JobError
from headrace.parts import PART_BYTES

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(str(path), compression="zstd")),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
ENCODING_HINT = "If the file has another encoding, give the source one such as `encoding: cp1252`"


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
        return (name.with_suffix("") if name.suffix in COMPRESSED_SUFFIXES else name).suffix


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


def blocks(file: File, encoding: str | None) -> Iterator[tuple[int, bytes]]:
    """Yields (first line, whole lines) of about `PART_BYTES`. Appending changes only the last block.

    UTF-8 passes unchecked, so that a bad byte costs the record that holds it and not the file.
    """
    with open_bytes(file) as stream:
        head = stream.read(4)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding)
    if encoding is None and len(head) == 4 and head.count(0) == 2 and head[0::2].count(0) != 1:
        encoding = "utf-16-le" if head[0] else "utf-16-be"

    line = 1
    with open_bytes(file) as stream:
        is_utf8 = codecs.lookup(encoding or "utf-8").name.startswith("utf-8")
        reader: IO[Any] = stream if is_utf8 else io.TextIOWrapper(stream, encoding, newline="\n")
        try:
            while block := reader.read(PART_BYTES) + reader.readline():
                data = block.removeprefix(codecs.BOM_UTF8) if is_utf8 else block.encode()
                data = data.replace(b"\r\n", b"\n") if b"\r" in data else data
                yield line, data
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))  # quicker than `count`
        except UnicodeError as error:
            raise JobError(f"{file.name} is not valid {encoding}: {error}.") from None


def decode(file: File, line: int, data: bytes) -> str:
    """For formats in which a bad byte leaves the bounds of records in doubt."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise JobError(f"{file.name}:{line}: not UTF-8. {ENCODING_HINT}.") from None
