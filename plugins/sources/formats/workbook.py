"""One sheet of an Excel workbook, read as a table. A formula gives the value that was saved with it."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from headrace.errors import HeadraceError, JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.formats import rows, tables
from headrace.plugins.sources.formats.cells import format_cell, scan_layout
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, unpacked_size_error
from headrace.settings.base import suggest

# openpyxl streams the sheets, but holds the shared strings in memory. They may take this many times
# `max_record_bytes`.
_MAX_SHARED_STRINGS_FACTOR = 16


def is_workbook(file: File) -> bool:
    """Return whether a file is an .xlsx workbook by its content, whatever its name."""
    try:
        with zipfile.ZipFile(file.path) as zip_file:
            return "xl/workbook.xml" in zip_file.namelist()
    except (zipfile.BadZipFile, OSError, NotImplementedError, ValueError):
        return False


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut the selected sheet of a workbook into pieces."""
    records = tables.to_records(file, _read_table(file, settings, notes), notes)
    return rows.to_pieces(Origin(file.name), records, settings)


def _read_table(file: File, settings: FileSettings, notes: Notes) -> Iterator[tables.TableRow]:
    """Yield the rows of the selected sheet. A workbook that cannot be read raises `JobError`."""
    from openpyxl.reader.excel import ExcelReader

    try:
        with file.path.open("rb") as stream:
            _check_sizes(file, stream, settings)
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it drops
                reader: Any = ExcelReader(stream, read_only=True, data_only=True)
                reader.read()
            with closing(reader.wb) as book:
                for sheet in reader.parser.sheets:  # openpyxl passes over one whose part it cannot find
                    if sheet.id and sheet.name not in book.sheetnames:
                        raise ValueError(f"its sheet '{sheet.name}' is missing")
                yield from _iter_rows(_select_sheet(file, book, settings.sheet), notes)
    except HeadraceError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise JobError(f"{file.name} is not a valid .xlsx workbook: {error}.") from None


def _check_sizes(file: File, stream: io.BufferedReader, settings: FileSettings) -> None:
    """Raise `JobError` if the workbook unpacks to too much, or would take too much memory.

    The sizes in the headers can be trusted, because `zipfile` never returns more than a header states.
    """
    members = zipfile.ZipFile(stream).infolist()
    if sum(member.file_size for member in members) > settings.max_unpacked_bytes:
        raise unpacked_size_error(file.name, settings.max_unpacked_bytes)
    in_memory_bytes = sum(
        member.file_size for member in members if not member.filename.startswith("xl/worksheets/")
    )
    if in_memory_bytes > max(_MAX_SHARED_STRINGS_FACTOR * settings.max_record_bytes, 1 << 20):
        raise JobError(f"{file.name} has too much text to hold. Save it as CSV, or raise `max_record_bytes`.")


def _select_sheet(file: File, book: Any, title: str | None) -> Any:
    """Return the sheet with this title, or without a title the only sheet that has data."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if title is not None:
        if title not in sheets:
            raise JobError(f"{file.name} has no sheet '{title}'. {suggest(title, sheets)}")
        return sheets[title]
    with_data = [name for name, sheet in sheets.items() if _has_data(sheet)]
    if len(with_data) > 1:
        raise JobError(f"{file.name} has several sheets. Give the source a `sheet`: {', '.join(with_data)}.")
    return sheets[(with_data or list(sheets))[0]]


def _has_data(sheet: Any) -> bool:
    sheet.reset_dimensions()  # some writers state them wrongly, which would truncate the table
    return any(str(value).strip() for row in sheet.values for value in row if value is not None)


def _iter_rows(sheet: Any, notes: Notes) -> Iterator[tables.TableRow]:
    """Yield each row that is not blank as text cells, or as an error message if a cell has no value.

    A cell that is merged over several rows counts for each of them.
    """
    with sheet._get_source() as xml:
        layout = scan_layout(xml)
    notes["hidden rows of a sheet, read like the others"] += layout.hidden_rows
    is_1904 = sheet.parent.epoch.year == 1904
    sheet.reset_dimensions()
    width = 0
    merged: dict[int, tuple[int, str]] = {}  # by column, the last row and the text of its latest merged cell
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [format_cell(cell, notes, is_1904=is_1904) for cell in row]
        if line in layout.unsaved:
            yield (
                line,
                f"the formula in {layout.unsaved[line]} has no saved value. Open the workbook and save it",
            )
        elif cell_error := next((cell.value for cell in row if cell.data_type == "e"), None):
            yield line, f"a cell holds the error {cell_error}"
        elif any(cell.strip() for cell in cells):
            width = max(width, len(cells), 2)  # empty cells at a row's end are not saved
            cells += [""] * (width - len(cells))
            for column in range(width) if layout.merged else ():
                if last_line := layout.merged.get((line, column + 1)):
                    merged[column] = last_line, cells[column]
                elif column in merged and line <= merged[column][0]:
                    cells[column] = merged[column][1]
            yield line, cells
