"""Plain text files. A document is a file, a line or a paragraph, without the blank lines around it."""

import re
from collections.abc import Iterator

from headrace.plugin import Invalid, Notes, Origin, Piece
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import ENCODING_HINT, File, check_record_size, read_blocks

_SPLIT_BY_ADVICE = ", or cut it up with `split_by`"
_LEADING_BLANK_LINES = re.compile(rb"(?:[ \t]*\n)*")
_PARAGRAPH = re.compile(rb"(?:^[ \t]*\S.*(?:\n|\Z))+", re.MULTILINE)
_UP_TO_LAST_BLANK_LINE = re.compile(rb".*\n[ \t]*\n", re.DOTALL)


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut a text file into pieces of whole documents. A piece's format is the value of `split_by`."""
    first_line = 1
    buffer: list[bytes] = []
    for _, block in read_blocks(file, settings, notes):
        # A block is cut only once another follows it, so that a small file stays one piece.
        end = _find_last_boundary(buffer[-1], settings.split_by) if buffer else 0
        if end:
            data = b"".join([*buffer[:-1], buffer[-1][:end]])
            yield _to_piece(file, first_line, data, settings)
            first_line += data.count(b"\n")
            buffer = [buffer[-1][end:] + block]
        else:
            buffer.append(block)
        # The blocks between the first and the last lie within one document.
        check_record_size(
            f"{file.name}:{first_line}", sum(map(len, buffer[1:-1])), settings, _SPLIT_BY_ADVICE
        )
    yield _to_piece(file, first_line, b"".join(buffer), settings)


def _to_piece(file: File, first_line: int, data: bytes, settings: FileSettings) -> tuple[Origin, Piece]:
    """Return `data` as a piece, after checking the size of its documents. Its lines are checked already."""
    if len(data) > settings.max_record_bytes and settings.split_by != "line":
        documents = [(0, data)] if settings.split_by == "file" else _split_paragraphs(data)
        for line, document in documents:
            check_record_size(f"{file.name}:{first_line + line}", len(document), settings, _SPLIT_BY_ADVICE)
    return Origin(file.name, first_line), Piece(settings.split_by, data)


def read_file(data: bytes) -> Iterator[tuple[int, object]]:
    """Yield the whole piece as one document."""
    blank = _LEADING_BLANK_LINES.match(data)
    yield 0, _to_record(data[blank.end() if blank else 0 :].rstrip())


def read_lines(data: bytes) -> Iterator[tuple[int, object]]:
    """Yield each line that is not blank as a document."""
    return ((number, _to_record(line)) for number, line in enumerate(data.split(b"\n")) if line.strip())


def read_paragraphs(data: bytes) -> Iterator[tuple[int, object]]:
    """Yield each run of lines between blank lines as a document."""
    return ((line, _to_record(paragraph)) for line, paragraph in _split_paragraphs(data))


def _split_paragraphs(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each paragraph after its first line, counted from 0."""
    line = counted_to = 0
    for match in _PARAGRAPH.finditer(data.replace(b"\f", b" ").replace(b"\v", b" ").replace(b"\r", b" ")):
        line += data.count(b"\n", counted_to, match.start())
        counted_to = match.start()
        yield line, data[match.start() : match.end()].rstrip(b"\n")


def _find_last_boundary(block: bytes, split_by: str) -> int:
    """Return the last offset in a block at which a document ends, or 0 if there is none."""
    if split_by == "paragraph":
        match = _UP_TO_LAST_BLANK_LINE.match(block)
        return match.end() if match else 0
    return len(block) if split_by == "line" else 0


def _to_record(data: bytes) -> object:
    """Return a document as a record, or an `Invalid` if it is not UTF-8."""
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return Invalid("not UTF-8", ENCODING_HINT)
