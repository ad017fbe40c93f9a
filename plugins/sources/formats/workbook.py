"""One sheet of an Excel workbook, read as a table. A formula gives the value that was saved with it."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from typing import Any

from headrace.errors import HeadraceError, JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.formats import rows, tables
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, too_large
from headrace.settings.base import suggest

_SHARED_STRINGS_BYTES = 16  # times `max_record_bytes`: they are held in memory


def is_workbook(file: File) -> bool:
    try:
        with zipfile.ZipFile(file.path) as zipped:
            return "xl/workbook.xml" in zipped.namelist()
    except (zipfile.BadZipFile, OSError, NotImplementedError, ValueError):
        return False


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    return rows.pieces(Origin(file.name), tables.records(file, _cells(file, settings), notes), settings)


def _cells(file: File, settings: FileSettings) -> Iterator[tables.Cells]:
    import openpyxl

    try:
        with file.path.open("rb") as stream:
            _check_sizes(file, stream, settings)
            with warnings.catch_warnings(action="ignore"):  # of styles that it does not keep
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                yield from _rows(_sheet(file, book, settings.sheet))
    except HeadraceError:
        raise
    except Exception as error:  # it raises whatever its parsers do
        raise JobError(f"{file.name} is not a whole .xlsx workbook: {error}.") from None


def _check_sizes(file: File, stream: io.BufferedReader, settings: FileSettings) -> None:
    """`zipfile` never gives more than a member's header states."""
    members = zipfile.ZipFile(stream).infolist()
    if sum(each.file_size for each in members) > settings.max_unpacked_bytes:
        raise too_large(file.name, settings.max_unpacked_bytes)
    whole = sum(each.file_size for each in members if not each.filename.startswith("xl/worksheets/"))
    if whole > max(_SHARED_STRINGS_BYTES * settings.max_record_bytes, 1 << 20):
        raise JobError(f"{file.name} has too much text to hold. Save it as CSV, or raise `max_record_bytes`.")


def _sheet(file: File, book: Any, wanted: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        if wanted not in sheets:
            raise JobError(f"{file.name} has no sheet '{wanted}'. {suggest(wanted, sheets)}")
        return sheets[wanted]
    filled = [name for name, sheet in sheets.items() if next(_rows(sheet), None)]
    if len(filled) > 1:
        raise JobError(f"{file.name} has several sheets. Give the source a `sheet`: {', '.join(filled)}.")
    return sheets[(filled or list(sheets))[0]]


def _rows(sheet: Any) -> Iterator[tables.Cells]:
    sheet.reset_dimensions()  # some writers state them wrongly, which would cut the table
    width = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(cell.value) for cell in row]
        if broken := next((cell.value for cell in row if cell.data_type == "e"), None):
            yield line, f"a cell holds the error {broken}"
        elif any(cell.strip() for cell in cells):
            width = max(width, len(cells), 2)  # empty cells at a row's end are not saved
            yield line, cells + [""] * (width - len(cells))


def _text(value: object) -> str:
    """As the sheet's CSV would have it."""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
