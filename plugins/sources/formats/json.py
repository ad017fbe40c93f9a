"""JSON Lines, and JSON arrays. The content says which a file is, not its name."""

import json
import re
from collections.abc import Iterator
from itertools import chain

import msgspec

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes, Origin, Piece
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, blocks, decode

_SPACE = re.compile(r"\s*")
_BETWEEN_ITEMS = re.compile(r"\s*,\s*")
_SNIFFED_LINES = 3


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    rest = blocks(file, settings.encoding)
    first = next(((line, data) for line, data in rest if not data.isspace()), None)
    if first is None:
        return
    if _has_a_record_per_line(first[1]):
        for line, data in chain([first], rest):
            yield Origin(file.name, line), Piece("jsonl", data)
        return
    data = b"".join(data for _, data in chain([first], rest))
    found = _array_items(data, first[0]) or list(_values(file, decode(file, first[0], data), first[0]))
    if len({line for line, _, _ in found}) == len(found):
        yield from rows.pieces(Origin(file.name), found)
    else:  # records that share a line are named by their number
        numbered = ((number, record, "") for number, (_, record, _) in enumerate(found, 1))
        yield from rows.pieces(Origin(file.name, unit="row"), numbered)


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


def _array_items(data: bytes, line: int) -> list[rows.Row] | None:
    """The quick way, for one strictly valid array: its items are found without being built."""
    try:
        items = msgspec.json.decode(data, type=list[msgspec.Raw])
    except (ValueError, RecursionError):
        return None
    found = []
    previous, end = 0, data.index(b"[") + 1
    for item in map(bytes, items):
        start = data.index(item[:1], end)
        line += data.count(b"\n", previous, start)
        found.append((line, item, ""))
        previous, end = start, start + len(item)
    return found


def _values(file: File, text: str, first_line: int) -> Iterator[rows.Row]:
    """Any run of JSON values, of which arrays give their items."""
    decoder = json.JSONDecoder()
    line, counted, place = first_line, 0, _skip(text, 0)
    in_array = False
    try:
        while place < len(text) or in_array:
            if text.startswith("]" if in_array else "[", place):
                in_array, place = not in_array, _skip(text, place + 1)
                continue
            end = decoder.raw_decode(text, place)[1]
            line, counted = line + text.count("\n", counted, place), place
            yield line, text[place:end].encode(), ""
            comma = _BETWEEN_ITEMS.match(text, end) if in_array else None
            place = comma.end() if comma else _skip(text, end)
            if in_array and not comma and not text.startswith("]", place):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, place)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise JobError(f"{file.name}:{first_line + error.lineno - 1}: invalid JSON: {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise JobError(f"{file.name}:{line}: invalid JSON: {error}.") from None


def _skip(text: str, place: int) -> int:
    found = _SPACE.match(text, place)
    return found.end() if found else place
