"""CSV and TSV with a header. A malformed row costs its first line, and reading goes on from the next."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.formats import rows, tables
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, blocks, texts

_STATED_DELIMITER = re.compile(r'"?sep=([^\w\n"])"?\n?')
_DELIMITERS = ",\t;|"

csv.field_size_limit(2**31 - 1)  # `max_record_bytes` is the limit


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    found = texts(file, blocks(file, settings, notes))
    lines = (line for text in found for line in io.StringIO(text, newline=None))
    head, limit = list(islice(lines, tables.SNIFFED_ROWS)), settings.max_record_bytes
    if stated := _STATED_DELIMITER.fullmatch(head[0]) if head else None:
        delimiter, head[0] = stated[1], "\n"
    else:
        preferred = "\t" if settings.format == "tsv" else ","
        delimiter = max(preferred + _DELIMITERS, key=lambda each: _fit(list(_cells(head, each, limit))))
    # Where the header has a space after each delimiter, that space is no part of any cell.
    first = next((line for line in head if delimiter in line), "")
    spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0 and first == first.lstrip()
    records = tables.records(file, _cells(chain(head, lines), delimiter, limit, spaced), notes)
    return rows.pieces(Origin(file.name), records, settings)


def _cells(lines: Iterable[str], delimiter: str, limit: int, spaced: bool = False) -> Iterator[tables.Cells]:
    source = iter(lines)
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        while (line := again.popleft() if again else next(source, None)) is not None:
            size = len(line) + (size if taken else 0)
            taken.append(line)
            if size > limit and len(taken) > 1:
                raise csv.Error(f"or else it is larger than `max_record_bytes: {limit}`")
            yield line

    number, tabs = 1, 0
    reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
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
            reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
        if any(cell.strip() for cell in cells):
            tabs = tabs or len(cells) - 1
            yield number, cells
        number += len(taken)
        taken.clear()


def _fit(head: list[tables.Cells]) -> int:
    """How many rows have as many cells as the header, if that has several."""
    start = tables.header_line(head)
    widths = [len(cells) for line, cells in head if line >= start and isinstance(cells, list)]
    return widths.count(widths[0]) if widths and widths[0] > 1 else 0
