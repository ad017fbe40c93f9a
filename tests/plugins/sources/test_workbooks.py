from datetime import datetime, time

import openpyxl
import pytest

from headrace.plugin import Notes
from headrace.plugins.sources import formats
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File


def read(tmp_path, rows, edit=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in [("a", "b"), *rows]:
        book.active.append(row)
    edit(book.active)
    book.save(tmp_path / "a.xlsx")
    notes = Notes()
    pieces = formats.cut(File("a.xlsx", tmp_path / "a.xlsx"), FileSettings(), notes)
    return [record for _, piece in pieces for _, record in formats.read(piece)], "".join(+notes)


@pytest.mark.parametrize(
    ("value", "code", "text", "note"),
    [
        (0.1 + 0.2, "General", "0.3", ""),
        (2.675, "0.00", "2.68", ""),
        (-1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(1,234.50)", ""),
        (19.5, "#,##0.00\\ [$€-407]", "19.50 €", ""),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567", ""),
        (time(14, 24), "h:mm AM/PM", "2:24 PM", ""),
        (datetime(2031, 3, 4), "[$-409]d-mmm-yy", "4-Mar-31", ""),
        (datetime(2031, 3, 4), "mm-dd-yy", "2031-03-04", "depends on the region"),
        (datetime(2031, 3, 4), "[$-407]d. mmmm yyyy", "2031-03-04", "depends on the region"),
        (5, ";;;", "5", "shows no value"),
    ],
)
def test_a_cell_reads_as_the_sheet_shows_it_or_a_note_says_why_not(tmp_path, value, code, text, note):
    records, notes = read(tmp_path, [("x", value)], lambda sheet: setattr(sheet["B2"], "number_format", code))
    assert (records, note in notes, bool(notes)) == ([{"a": "x", "b": text}], True, bool(note))


def test_a_formula_without_a_saved_value_is_not_taken_for_an_empty_cell(tmp_path):
    (first, second), _ = read(tmp_path, [("x", "=1+1"), ("y", 2)])
    assert ("B2 has no saved value" in first.detail, second) == (True, {"a": "y", "b": "2"})


def test_a_merged_cell_counts_for_each_of_its_rows_and_a_hidden_row_is_noted(tmp_path):
    def edit(sheet):
        sheet.merge_cells("B2:B3")
        sheet.row_dimensions[4].hidden = True

    records, notes = read(tmp_path, [("x", "fruit"), ("y",), ("z",)], edit)
    assert ([record["b"] for record in records], "hidden rows" in notes) == (["fruit", "fruit", ""], True)
