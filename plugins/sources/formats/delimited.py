"""CSV and TSV with a header. A malformed row costs its first line, and reading goes on from the next."""

import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import msgspec

from headrace.errors import JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, blocks, decode

_SNIFFED_LINES = 50
_DELIMITERS = ",\t;|"

csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    return rows.pieces(Origin(file.name), _records(file, settings, notes))


def _records(file: File, settings: FileSettings, notes: Notes) -> Iterator[rows.Row]:
    texts = (decode(file, line, data) for line, data in blocks(file, settings.encoding))
    lines = (line for text in texts for line in io.StringIO(text, newline=None))
    head = list(islice(lines, _SNIFFED_LINES))
    preferred = "\t" if settings.format == "tsv" else ","
    delimiter = max(preferred + _DELIMITERS, key=lambda candidate: _fit(head, candidate))
    header_line = _header_line(head, delimiter)

    header: list[str] | None = None
    for line, cells in _cells(chain(head, lines), delimiter):
        if line < header_line:
            notes["title lines above a table's header, skipped"] += 1
        elif header is None:
            header = _names(file, line, cells)
        elif isinstance(cells, str):
            yield line, b"", cells
        elif (
            len(header) > 1
            and [cell.strip().removeprefix("\ufeff") for cell in cells[: len(header)]] == header
        ):
            notes["repeated header rows, skipped"] += 1
        elif len(cells) < len(header) or any(cells[len(header) :]):
            yield line, b"", f"it has {len(cells)} cells, and the header has {len(header)}"
        else:
            yield line, msgspec.json.encode(dict(zip(header, cells, strict=False))), ""


def _cells(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str] | str]]:
    """Yields (first line, the row's cells or what is wrong with it). Blank rows are passed over."""
    source = iter(lines)
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    number, tabs = 1, 0
    reader = csv.reader(feed(), delimiter=delimiter, strict=True)
    while True:
        cells: list[str] | str
        try:
            cells = next(reader)
            if delimiter == "\t" and len(taken) > 1 and all(line.count("\t") == tabs > 0 for line in taken):
                raise csv.Error  # two stray quotes have joined lines that are each a whole row
        except StopIteration:
            return
        except csv.Error as error:
            # Most TSV is not quoted at all, so there a quote that does not pair up is text.
            plain = taken[0].rstrip("\n").split(delimiter)
            cells = plain if delimiter == "\t" else f"its quotes do not pair up ({error})"
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = csv.reader(feed(), delimiter=delimiter, strict=True)
        if any(cell.strip() for cell in cells):
            tabs = tabs or len(cells) - 1
            yield number, cells
        number += len(taken)
        taken.clear()


def _widths(head: list[str], delimiter: str) -> list[tuple[int, int, int]]:
    """For each well-formed row: its line, its cells, and those of them that are filled."""
    found = [(line, cells) for line, cells in _cells(head, delimiter) if isinstance(cells, list)]
    return [(line, len(cells), sum(bool(cell.strip()) for cell in cells)) for line, cells in found]


def _header_line(head: list[str], delimiter: str) -> int:
    """The first row, unless it is a title: a lone phrase above rows that all have several cells."""
    widths = _widths(head, delimiter)
    for place, (line, _, filled) in enumerate(widths[:5]):
        if filled > 1:
            is_title = place and head[widths[0][0] - 1].strip(f'{delimiter}\n "').count(" ")
            return line if is_title and all(width > 1 for _, width, _ in widths[place : place + 5]) else 0
    return 0


def _fit(head: list[str], delimiter: str) -> int:
    """How many rows have as many cells as the header, if that has several."""
    start = _header_line(head, delimiter)
    widths = [width for line, width, _ in _widths(head, delimiter) if line >= start]
    return widths.count(widths[0]) if widths and widths[0] > 1 else 0


def _names(file: File, line: int, cells: list[str] | str) -> list[str]:
    if isinstance(cells, str):
        raise JobError(f"{file.name}:{line}: the header is malformed: {cells}.")
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise JobError(f"{file.name}:{line}: the header has two columns named '{name}'.")
    return names
