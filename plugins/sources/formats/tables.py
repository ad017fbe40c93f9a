"""Turns the rows of a table into records, named by its header."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import msgspec

from headrace.errors import JobError
from headrace.plugin import Notes
from headrace.plugins.fields import plain_key
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.streams import File

Cells = tuple[int, list[str] | str]
"""A row that is not blank: its first line, and its cells or what is wrong with it."""

SNIFFED_ROWS = 50


def records(file: File, table: Iterable[Cells], notes: Notes) -> Iterator[rows.Row]:
    rest = iter(table)
    head = list(islice(rest, SNIFFED_ROWS))
    header: list[str] | None = None
    start = header_line(head)
    for line, cells in chain(head, rest):
        if line < start:
            notes["title lines above a table's header, skipped"] += 1
        elif header is None:
            header = _names(file, line, cells)
        elif isinstance(cells, str):
            yield line, b"", cells
        elif len(header) > 1 and [c.strip().removeprefix("\ufeff") for c in cells[: len(header)]] == header:
            notes["repeated header rows, skipped"] += 1
        elif len(cells) < len(header) or any(cells[len(header) :]):
            yield line, b"", f"it has {len(cells)} cells, and the header has {len(header)}"
        else:
            yield line, msgspec.json.encode({k: v for k, v in zip(header, cells, strict=False) if k or v}), ""


def header_line(head: Sequence[Cells]) -> int:
    """The first row, unless it is a title: a lone phrase above rows that all have several cells."""
    found = [(line, cells) for line, cells in head if isinstance(cells, list)]
    for place, (line, cells) in enumerate(found[:5]):
        if sum(bool(cell.strip()) for cell in cells) > 1:
            is_title = place and (" " in "".join(found[0][1]).strip() or len(found[0][1]) > 1)
            return line if is_title and all(len(each) > 1 for _, each in found[place : place + 5]) else 0
    return 0


def _names(file: File, line: int, cells: list[str] | str) -> list[str]:
    if isinstance(cells, str):
        raise JobError(f"{file.name}:{line}: the header is malformed: {cells}.")
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    seen = set()
    for name in filter(None, names):
        if plain_key(name) in seen:
            raise JobError(f"{file.name}:{line}: the header has two columns named '{name}'.")
        seen.add(plain_key(name))
    return names
