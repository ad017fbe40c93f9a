"""Turns a workbook's cell into the text that its sheet shows."""

import re
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from typing import IO, Any

from headrace.plugin import Notes

_REGIONAL_FORMATS = ("mm-dd-yy", "m/d/yy h:mm")
"""How openpyxl names the built-in date formats, which each computer shows in its own region's way."""
_FOREIGN_FORMAT = re.compile(r"\[(dbnum|natnum)|\[\$-(?!(0*[48c]09|en-\w\w)\])", re.IGNORECASE)
"""A format with other numerals, or with the names of months and days in another language than English."""
_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN_ROW = re.compile(rb'<(?:\w+:)?row [^>]*\bhidden="(?:1|true)"')
_UNSAVED_FORMULA = re.compile(
    rb'<c (?![^>]*\bt="str")[^>]*?\br="([A-Z]+\d+)"[^>]*>'
    rb"<f\b(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v\s*/>|<v></v>)?</c>"
)


def format_cell(cell: Any, notes: Notes, *, is_1904: bool) -> str:
    """Return a cell as its number format shows it. Where that is not known, return its plain value."""
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float | date | time | timedelta):
        return _format_plainly(value)
    code = cell.number_format or "General"
    if code.lower() in ("general", "@"):
        return _format_plainly(value)
    is_foreign = _FOREIGN_FORMAT.search(code) and (
        re.search("mmm|ddd|num", code, re.IGNORECASE) or "F400" in code
    )
    if code in _REGIONAL_FORMATS or is_foreign:
        notes["cells whose look depends on the region, read as plain numbers or ISO dates"] += 1
        return _format_plainly(value)
    from xlfmt import format_value

    serial = value / timedelta(days=1) if isinstance(value, timedelta) else value
    try:
        text = str(format_value(serial, code, date1904=is_1904)).strip()
    except (ValueError, ArithmeticError, LookupError, TypeError):
        text = ""
    if not text.strip("#"):
        notes["cells whose number format shows no value, read as plain numbers or ISO dates"] += 1
        return _format_plainly(value)
    return text


def _format_plainly(value: object) -> str:
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else str(value)


@dataclass
class SheetLayout:
    """What openpyxl does not tell of a sheet that it streams. Cells are (row, column), counted from 1."""

    merged: dict[tuple[int, int], int] = field(default_factory=dict)
    """By the first cell of a merged range that spans rows, its last row."""
    unsaved: dict[int, str] = field(default_factory=dict)
    """By row, a cell whose formula has no saved value, as in a file that a program wrote."""
    hidden_rows: int = 0


def scan_layout(xml: IO[bytes]) -> SheetLayout:
    """Search the XML of a sheet, some rows at a time. Parsing it a second time would double the cost."""
    from openpyxl.utils.cell import coordinate_to_tuple

    layout, rest = SheetLayout(), b""
    while True:
        block = xml.read(1 << 20)
        text = rest + block
        end = text.rfind(b"row>") + 1 if block else len(text)
        text, rest = text[:end], text[end:]
        layout.hidden_rows += len(_HIDDEN_ROW.findall(text))
        for name in map(bytes.decode, _UNSAVED_FORMULA.findall(text) if b"<f" in text else ()):
            layout.unsaved[coordinate_to_tuple(name)[0]] = name
        for cells in _MERGE.findall(text):
            first, last = map(coordinate_to_tuple, cells.decode().split(":"))
            if last[0] > first[0]:
                layout.merged[first] = last[0]
        if not block:
            return layout
