"""JSON Lines, and JSON arrays. The content says which a file is, not its name."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NoReturn

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes, Origin, Piece
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, blocks, check_size, texts

_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(rb'\s*\{\s*"(data|records|rows|examples|items)"\s*:\s*(?=\[\s*\{(?!\s*"(role|from)"))')
_SNIFFED_LINES = 3
_SNIFFED_RECORDS = 100
_LONGEST_LITERAL = 12  # a pair of \u escapes


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    sniffed = (data for _, data in blocks(file, settings, Notes(), long_lines=True) if not data.isspace())
    head = next(sniffed, None)
    if head is None:
        return
    wrapper = _WRAPPER.match(head)
    if _has_a_record_per_line(head) and not (wrapper and b"\n{" not in head.strip()):
        for line, data in blocks(file, settings, notes):
            yield Origin(file.name, line), Piece("jsonl", data)
        return
    if wrapper:
        notes[f"JSON files whose records were taken from `{wrapper[1].decode()}`"] += 1
    found = _Document(file, settings, notes).records(wrapped=bool(wrapper))
    first = list(islice(found, _SNIFFED_RECORDS))
    if len({line for line, _, _ in first}) == len(first):
        yield from rows.pieces(Origin(file.name), chain(first, found), settings)
    else:  # records that share a line are named by their number
        numbered = ((number, record, "") for number, (_, record, _) in enumerate(chain(first, found), 1))
        yield from rows.pieces(Origin(file.name, unit="row"), numbered, settings)


def read_lines(data: bytes) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(data.split(b"\n")):
        if line and not line.isspace():
            yield number, rows.parse_json(line.removeprefix(b"\xef\xbb\xbf"))  # `cat` leaves marks within


def _has_a_record_per_line(block: bytes) -> bool:
    """A malformed first line does not make JSON Lines into one malformed document."""
    lines = [line.strip() for line in block.lstrip().split(b"\n", _SNIFFED_LINES)[:_SNIFFED_LINES]]
    later = [line.startswith(b"{") and isinstance(rows.parse_json(line), dict) for line in lines[1:]]
    if later == [True, True]:  # within one document, a comma would part them
        return True
    if lines[0] == b"{" or b"\r" in lines[0]:
        return False
    if not lines[0].startswith(b"["):
        return True
    return len(lines) > 1 and lines[0].endswith(b"]") and not isinstance(rows.parse_json(lines[1]), Invalid)


class _Document:
    """Reads a run of JSON values, of which arrays give their items. It holds about one record at a time."""

    def __init__(self, file: File, settings: FileSettings, notes: Notes) -> None:
        self._file, self._settings = file, settings
        self._rest = texts(file, blocks(file, settings, notes, long_lines=True))
        self._text, self._place, self._line, self._column = "", 0, 1, 0
        self._decode = json.JSONDecoder().raw_decode

    def records(self, *, wrapped: bool) -> Iterator[rows.Row]:
        """If `wrapped`, the array is the only value of an object."""
        if wrapped:
            self._take("{")
            self._value()
            self._take(":")
        while self._next():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._next() != "]":
                    self._fail("Expecting ',' or ']'", self._place)
            if wrapped and not (self._take("}") and not self._next()):
                self._fail("Expecting the end of the file after its list of records", self._place)

    def _next(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            found = _SPACE.match(self._text, self._place)
            self._advance(found.end() if found else self._place)
            if self._place < len(self._text) or not self._more(1):
                return self._text[self._place : self._place + 1]

    def _take(self, character: str) -> bool:
        found = self._next() == character
        self._place += found
        return found

    def _value(self) -> rows.Row:
        self._next()
        while True:
            held = len(self._text) - self._place
            try:
                end = self._decode(self._text, self._place)[1]
                if end < len(self._text) - _LONGEST_LITERAL or not self._more(1):
                    row = self._line, self._text[self._place : end].encode(), ""
                    self._advance(end)
                    return row
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(self._text) - _LONGEST_LITERAL or "Unterminated" in error.msg
                if cut_short:
                    check_size(f"{self._file.name}:{self._line}", held, self._settings)
                if not (cut_short and self._more(held)):
                    self._fail(error.msg.removesuffix(" at"), error.pos)
            except (ValueError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
                raise JobError(f"{self._file.name}:{self._line}: invalid JSON: {cause}.") from None

    def _more(self, least: int) -> bool:
        added: list[str] = []
        while sum(map(len, added)) < max(least, 1) and (text := next(self._rest, None)) is not None:
            added.append(text)
        if any(added):
            self._column = self._column_of(self._place) - 1
            self._text, self._place = "".join([self._text[self._place :], *added]), 0
        return any(added)

    def _advance(self, place: int) -> None:
        self._line, self._place = self._line + self._text.count("\n", self._place, place), place

    def _column_of(self, place: int) -> int:
        start = self._text.rfind("\n", 0, place)
        return place - start + (self._column if start < 0 else 0)

    def _fail(self, cause: str, place: int) -> NoReturn:
        self._advance(place)
        raise JobError(
            f"{self._file.name}:{self._line}: invalid JSON: {cause} at column {self._column_of(place)}."
        )
