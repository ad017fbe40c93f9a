"""Conversion of the rows of a CSV file or a sheet to records, whose keys are the names in the header."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import msgspec

from headrace.errors import JobError
from headrace.plugin import Notes
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.streams import File
from headrace.strings.keys import to_snake_case

TableRow = tuple[int, list[str] | str]
"""A row that is not blank: the number of its first line, and either its cells or an error message."""

SNIFF_ROWS = 50
"""How many rows are examined to find the delimiter and the header."""


def to_records(file: File, table: Iterable[TableRow], notes: Notes) -> Iterator[rows.Row]:
    """Yield each row below the header as a JSON object. Titles and repeated headers are only counted."""
    rest = iter(table)
    head = list(islice(rest, SNIFF_ROWS))
    header: list[str] | None = None
    start = find_header_line(head)
    for line, cells in chain(head, rest):
        if line < start:
            notes["title lines above a table's header, skipped"] += 1
        elif header is None:
            header = _parse_header(file, line, cells)
        elif isinstance(cells, str):
            yield line, b"", cells
        elif len(header) > 1 and [c.strip().removeprefix("\ufeff") for c in cells[: len(header)]] == header:
            notes["repeated header rows, skipped"] += 1
        elif len(cells) < len(header) or any(cells[len(header) :]):
            yield line, b"", f"it has {len(cells)} cells, and the header has {len(header)}"
        else:
            record = {name: cell for name, cell in zip(header, cells, strict=False) if name or cell}
            yield line, msgspec.json.encode(record), ""


def find_header_line(head: Sequence[TableRow]) -> int:
    """Return the line of the header if there is a title above it, and else 0.

    A title is up to four rows with one filled cell each, above rows that all have several cells. A lone word
    with no delimiter is taken for the header of a one-column table instead, and so is pandas' `,text`.
    """
    valid_rows = [(line, cells) for line, cells in head if isinstance(cells, list)]
    for index, (line, cells) in enumerate(valid_rows[:5]):
        if sum(bool(cell.strip()) for cell in cells) > 1:
            first_cells = valid_rows[0][1]
            has_title = index > 0 and (" " in "".join(first_cells).strip() or len(first_cells) > 1)
            has_title &= not (len(first_cells) == 2 and not first_cells[0] and cells[0].isdecimal())
            return line if has_title and all(len(row) > 1 for _, row in valid_rows[index : index + 5]) else 0
    return 0


def _parse_header(file: File, line: int, cells: list[str] | str) -> list[str]:
    """Return the column names. Raise `JobError` if the row is malformed or two names mean the same key."""
    if isinstance(cells, str):
        raise JobError(f"{file.name}:{line}: the header is malformed: {cells}.")
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    seen = set()
    for name in filter(None, names):
        if to_snake_case(name) in seen:
            raise JobError(f"{file.name}:{line}: the header has two columns named '{name}'.")
        seen.add(to_snake_case(name))
    return names
