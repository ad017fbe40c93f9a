"""CSV and TSV files with a header. A malformed row drops only its first line, and the next is read anew."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.formats import rows, tables
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, decode_blocks, read_blocks

_SEP_LINE = re.compile(r'"?sep=([^\w\n"])"?\n?')  # Excel's `sep=;` line
_DELIMITERS = ",\t;|"

csv.field_size_limit(2**31 - 1)  # `max_record_bytes` is the limit


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut a table into pieces. The delimiter is that of a `sep=` line, or else the one that fits best."""
    texts = decode_blocks(file, read_blocks(file, settings, notes))
    lines = (line for text in texts for line in io.StringIO(text, newline=None))
    head = list(islice(lines, tables.SNIFF_ROWS))
    max_bytes = settings.max_record_bytes
    sep_line = _SEP_LINE.fullmatch(head[0]) if head else None
    if sep_line:
        delimiter = sep_line[1]
        head[0] = "\n"  # blanked rather than removed, to keep the line numbers
    else:
        preferred = "\t" if settings.format == "tsv" else ","
        delimiter = max(
            preferred + _DELIMITERS,
            key=lambda candidate: _score_delimiter(list(_parse_rows(head, candidate, max_bytes))),
        )
    # Where the header has a space after each delimiter, that space is no part of any cell.
    header = next((line for line in head if delimiter in line), "")
    skip_space = header.count(delimiter) == header.count(f"{delimiter} ") > 0 and header == header.lstrip()
    records = tables.to_records(
        file, _parse_rows(chain(head, lines), delimiter, max_bytes, skip_space), notes
    )
    return rows.to_pieces(Origin(file.name), records, settings)


def _parse_rows(
    lines: Iterable[str], delimiter: str, max_bytes: int, skip_space: bool = False
) -> Iterator[tables.TableRow]:
    """Yield each row that is not blank, after the number of its first line.

    A quoted cell can span lines, so a stray quote would swallow the rows after it. When a row fails to parse,
    only its first line is therefore consumed, and a new reader starts on the others.
    """
    source = iter(lines)
    pushed_back: deque[str] = deque()  # lines to parse again after an error
    row_lines: list[str] = []  # the lines that the reader has consumed for the current row

    def feed_lines() -> Iterator[str]:
        size = 0
        while (line := pushed_back.popleft() if pushed_back else next(source, None)) is not None:
            size = len(line) + (size if row_lines else 0)
            row_lines.append(line)
            if size > max_bytes and len(row_lines) > 1:
                raise csv.Error(f"or else it is larger than `max_record_bytes: {max_bytes}`")
            yield line

    line_number = 1
    header_tabs = 0
    reader = csv.reader(feed_lines(), delimiter=delimiter, strict=True, skipinitialspace=skip_space)
    while True:
        cells: list[str] | str
        try:
            cells = next(reader)
            if (
                delimiter == "\t"
                and len(row_lines) > 1
                and all(line.count("\t") == header_tabs > 0 for line in row_lines)
            ):
                raise csv.Error  # two stray quotes have joined lines that are each a whole row
        except StopIteration:
            return
        except csv.Error as error:
            # Most TSV is not quoted at all, so there a quote that does not pair up is text.
            unquoted = row_lines[0].rstrip("\n").split(delimiter)
            cells = unquoted if delimiter == "\t" else f"its quotes do not pair up ({error})"
            pushed_back.extendleft(reversed(row_lines[1:]))
            del row_lines[1:]
            reader = csv.reader(feed_lines(), delimiter=delimiter, strict=True, skipinitialspace=skip_space)
        if any(cell.strip() for cell in cells):
            header_tabs = header_tabs or len(cells) - 1
            yield line_number, cells
        line_number += len(row_lines)
        row_lines.clear()


def _score_delimiter(head: list[tables.TableRow]) -> int:
    """Return how many rows have as many cells as the header, or 0 if the header has only one."""
    start = tables.find_header_line(head)
    widths = [len(cells) for line, cells in head if line >= start and isinstance(cells, list)]
    return widths.count(widths[0]) if widths and widths[0] > 1 else 0
