"""JSON Lines and JSON arrays. A file's content decides which of the two it is, whatever its name."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NoReturn

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes, Origin, Piece
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_record_size, decode_blocks, read_blocks

_WHITESPACE = re.compile(r"\s*")
# The start of `{"data": [{...`, unless the list holds messages, in which case the object is one record.
_WRAPPER = re.compile(rb'\s*\{\s*"(data|records|rows|examples|items)"\s*:\s*(?=\[\s*\{(?!\s*"(role|from)"))')
_SNIFF_LINES = 3
_SNIFF_RECORDS = 100
# The longest token that can look complete or malformed only because the buffer ends in it: two \u escapes.
_MAX_TOKEN_CHARS = 12


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut a file into pieces. JSON Lines are passed on unparsed, while other JSON is split into `rows`."""
    non_blank = (
        data for _, data in read_blocks(file, settings, Notes(), allow_long_lines=True) if not data.isspace()
    )
    head = next(non_blank, None)
    if head is None:
        return
    wrapper = _WRAPPER.match(head)
    if _is_json_lines(head) and not (wrapper and b"\n{" not in head.strip()):
        for line, data in read_blocks(file, settings, notes):
            yield Origin(file.name, line), Piece("jsonl", data)
        return
    if wrapper:
        notes[f"JSON files whose records were taken from `{wrapper[1].decode()}`"] += 1
    records = _JsonReader(file, settings, notes).iter_records(is_wrapped=bool(wrapper))
    first_records = list(islice(records, _SNIFF_RECORDS))
    if len({line for line, _, _ in first_records}) == len(first_records):
        yield from rows.to_pieces(Origin(file.name), chain(first_records, records), settings)
    else:  # records that share a line are named by their number
        numbered = (
            (number, record, "") for number, (_, record, _) in enumerate(chain(first_records, records), 1)
        )
        yield from rows.to_pieces(Origin(file.name, unit="row"), numbered, settings)


def read_lines(data: bytes) -> Iterator[tuple[int, object]]:
    """Yield the value on each line of JSON Lines, or an `Invalid`, after the line's index."""
    # Files that were concatenated leave byte order marks at the start of lines.
    for number, line in enumerate(data.split(b"\n")):
        if line and not line.isspace():
            yield number, rows.parse_json(line.removeprefix(b"\xef\xbb\xbf"))


def _is_json_lines(block: bytes) -> bool:
    """Return whether a file's first block looks like JSON Lines.

    Several lines are examined, so that a malformed first line does not pass for the start of a document.
    """
    lines = [line.strip() for line in block.lstrip().split(b"\n", _SNIFF_LINES)[:_SNIFF_LINES]]
    is_object = [line.startswith(b"{") and isinstance(rows.parse_json(line), dict) for line in lines[1:]]
    if is_object == [True, True]:  # within one document, a comma would separate them
        return True
    if lines[0] == b"{" or b"\r" in lines[0]:
        return False
    if not lines[0].startswith(b"["):
        return True
    return len(lines) > 1 and lines[0].endswith(b"]") and not isinstance(rows.parse_json(lines[1]), Invalid)


class _JsonReader:
    """A streaming reader for a sequence of JSON values, each of which is a record or an array of records.

    Only the current block and the current record are held in memory. `raw_decode` finds where a record ends.
    If it fails near the end of the buffer, the record may be incomplete, so the buffer is doubled and the
    record is parsed again.
    """

    def __init__(self, file: File, settings: FileSettings, notes: Notes) -> None:
        self._file = file
        self._settings = settings
        self._texts = decode_blocks(file, read_blocks(file, settings, notes, allow_long_lines=True))
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # the line of the file at that position
        self._column_offset = 0  # how many characters of the buffer's first line have been discarded
        self._raw_decode = json.JSONDecoder().raw_decode

    def iter_records(self, *, is_wrapped: bool) -> Iterator[rows.Row]:
        """Yield each record's JSON with its line. With `is_wrapped`, the file is `{"key": [records]}`."""
        if is_wrapped:
            self._accept("{")
            self._read_value()
            self._accept(":")
        while self._peek():
            if not self._accept("["):
                yield self._read_value()
                continue
            while not self._accept("]"):
                yield self._read_value()
                has_comma = self._accept(",")
                if not has_comma and self._peek() != "]":
                    self._fail("Expecting ',' or ']'", self._position)
            if is_wrapped:
                is_closed = self._accept("}")
                if not is_closed or self._peek():
                    self._fail("Expecting the end of the file after its list of records", self._position)

    def _peek(self) -> str:
        """Skip whitespace, and return the next character without consuming it, or "" at the end."""
        while True:
            match = _WHITESPACE.match(self._buffer, self._position)
            self._advance(match.end() if match else self._position)
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            has_more = self._fill(1)
            if not has_more:
                return ""

    def _accept(self, character: str) -> bool:
        """Consume the next character if it is this one, and return whether it was."""
        is_next = self._peek() == character
        if is_next:
            self._position += 1
        return is_next

    def _read_value(self) -> rows.Row:
        """Consume one JSON value, and return its text with the line on which it starts."""
        self._peek()
        while True:
            buffered_chars = len(self._buffer) - self._position
            try:
                end = self._raw_decode(self._buffer, self._position)[1]
                has_grown = False
                if end >= len(self._buffer) - _MAX_TOKEN_CHARS:  # a number may continue in the next block
                    has_grown = self._fill(1)
                if not has_grown:
                    row = self._line, self._buffer[self._position : end].encode(), ""
                    self._advance(end)
                    return row
            except json.JSONDecodeError as error:
                is_incomplete = (
                    error.pos >= len(self._buffer) - _MAX_TOKEN_CHARS or "Unterminated" in error.msg
                )
                has_grown = False
                if is_incomplete:
                    check_record_size(f"{self._file.name}:{self._line}", buffered_chars, self._settings)
                    has_grown = self._fill(buffered_chars)
                if not has_grown:
                    self._fail(error.msg.removesuffix(" at"), error.pos)
            except (ValueError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
                raise JobError(f"{self._file.name}:{self._line}: invalid JSON: {cause}.") from None

    def _fill(self, min_chars: int) -> bool:
        """Read at least `min_chars` more if the file has them, and return whether the buffer has grown.

        Growing discards the text that has been consumed.
        """
        added: list[str] = []
        while sum(map(len, added)) < max(min_chars, 1) and (text := next(self._texts, None)) is not None:
            added.append(text)
        if any(added):
            self._column_offset = self._column_at(self._position) - 1
            self._buffer = "".join([self._buffer[self._position :], *added])
            self._position = 0
        return any(added)

    def _advance(self, position: int) -> None:
        """Move to a position in the buffer, and count the lines on the way."""
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _column_at(self, position: int) -> int:
        """Return the column in the file, counted from 1, of a position in the buffer."""
        start = self._buffer.rfind("\n", 0, position)
        return position - start + (self._column_offset if start < 0 else 0)

    def _fail(self, cause: str, position: int) -> NoReturn:
        """Raise `JobError` for a syntax error at a position in the buffer."""
        self._advance(position)
        raise JobError(
            f"{self._file.name}:{self._line}: invalid JSON: {cause} at column {self._column_at(position)}."
        )
