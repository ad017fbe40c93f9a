"""Plain text. A document is a file, a line, or a paragraph, without the blank lines around it."""

import re
from collections.abc import Iterator

from headrace.plugin import Invalid, Notes, Origin, Piece
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import ENCODING_HINT, File, blocks, check_size

_ADVICE = ", or cut it up with `split_by`"
_BLANK_START = re.compile(rb"(?:[ \t]*\n)*")
_PARAGRAPH = re.compile(rb"(?:^[ \t]*\S.*(?:\n|\Z))+", re.MULTILINE)
_UP_TO_LAST_BLANK_LINE = re.compile(rb".*\n[ \t]*\n", re.DOTALL)


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    first = 1
    held: list[bytes] = []
    for _, block in blocks(file, settings, notes):
        # A block is cut only once another follows it, so that a small file stays one piece.
        if held and (end := _boundary(held[-1], settings.split_by)):
            data = b"".join([*held[:-1], held[-1][:end]])
            yield _piece(file, first, data, settings)
            first, held = first + data.count(b"\n"), [held[-1][end:]]
            block = held.pop() + block
        held.append(block)
        check_size(f"{file.name}:{first}", sum(map(len, held[1:-1])), settings, _ADVICE)
    yield _piece(file, first, b"".join(held), settings)


def _piece(file: File, first: int, data: bytes, settings: FileSettings) -> tuple[Origin, Piece]:
    if len(data) > settings.max_record_bytes and settings.split_by != "line":
        whole = [(0, data)] if settings.split_by == "file" else _paragraphs(data)
        for line, document in whole:
            check_size(f"{file.name}:{first + line}", len(document), settings, _ADVICE)
    return Origin(file.name, first), Piece(settings.split_by, data)


def read_file(data: bytes) -> Iterator[tuple[int, object]]:
    blank = _BLANK_START.match(data)
    yield 0, _document(data[blank.end() if blank else 0 :].rstrip())


def read_lines(data: bytes) -> Iterator[tuple[int, object]]:
    return ((number, _document(line)) for number, line in enumerate(data.split(b"\n")) if line.strip())


def read_paragraphs(data: bytes) -> Iterator[tuple[int, object]]:
    return ((line, _document(paragraph)) for line, paragraph in _paragraphs(data))


def _paragraphs(data: bytes) -> Iterator[tuple[int, bytes]]:
    line = counted = 0
    for found in _PARAGRAPH.finditer(data.replace(b"\f", b" ").replace(b"\v", b" ").replace(b"\r", b" ")):
        line, counted = line + data.count(b"\n", counted, found.start()), found.start()
        yield line, data[found.start() : found.end()].rstrip(b"\n")


def _boundary(block: bytes, split_by: str) -> int:
    """The last place in a block at which a document ends, or 0."""
    if split_by == "paragraph":
        found = _UP_TO_LAST_BLANK_LINE.match(block)
        return found.end() if found else 0
    return len(block) if split_by == "line" else 0


def _document(data: bytes) -> object:
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return Invalid("not UTF-8", ENCODING_HINT)
