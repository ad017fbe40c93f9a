"""Reads the lines of a PDF's pages with PDFium, each with its place, its type size and its tag."""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

_LINE = re.compile(r"[^\s\x02\ufffe][^\r\n\x02\ufffe]*[\x02\ufffe]?")
_HYPHENS = {0x02: "-", 0xFFFE: "-"}  # what PDFium puts for a hyphen at the end of a line
_HEADING_TAGS = {"Title": 0, **{f"H{level}": level for level in range(1, 7)}}


class Line(NamedTuple):
    text: str
    page: int
    baseline: float
    """Points from the bottom of the page."""
    margin: float
    """Its distance from the nearer of the page's top and bottom, as a fraction of the height."""
    size: float
    """The type size in points: the smaller of those at its two ends."""
    is_bold: bool
    tag: int | None
    """In a tagged PDF, the level of the heading that it belongs to, with 0 for the title."""


def read_lines(document: Any, number: int) -> list[Line]:
    """Return the lines of the page with that number, from 1, in the order in which they are drawn."""
    with closing(document[number - 1]) as page, closing(page.get_textpage()) as text_page:
        _, bottom, _, top = page.get_bbox()
        headings = _find_tagged_headings(page)
        # One character for each index. `get_text_range` leaves some out, which would shift the indices.
        codes = (raw.FPDFText_GetUnicode(text_page.raw, index) for index in range(text_page.count_chars()))
        text = "".join(chr(code) if code < 0x110000 else "\ufffd" for code in codes)
        lines = []
        for match in _LINE.finditer(text):
            content = match[0].rstrip()
            first, last = match.start(), match.start() + len(content) - 1
            x, y = ctypes.c_double(), ctypes.c_double()
            raw.FPDFText_GetCharOrigin(text_page.raw, first, x, y)
            text_object = raw.FPDFText_GetTextObject(text_page.raw, last)
            lines.append(
                Line(
                    content.translate(_HYPHENS).encode("utf-16", "surrogatepass").decode("utf-16", "replace"),
                    number,
                    y.value,
                    min(y.value - bottom, top - y.value) / max(top - bottom, 1),
                    min(_measure_size(text_page, first), _measure_size(text_page, last)),
                    _is_bold(text_page, first) and _is_bold(text_page, last),
                    headings.get(raw.FPDFPageObj_GetMarkedContentID(text_object)) if text_object else None,
                )
            )
    return lines


def has_image(document: Any, number: int) -> bool:
    with closing(document[number - 1]) as page:
        return any(isinstance(each, pdfium.PdfImage) for each in page.get_objects())


def _measure_size(text_page: Any, index: int) -> float:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page.raw, index, matrix)
    return round(float(raw.FPDFText_GetFontSize(text_page.raw, index)) * math.hypot(matrix.c, matrix.d), 1)


def _is_bold(text_page: Any, index: int) -> bool:
    name = ctypes.create_string_buffer(128)
    raw.FPDFText_GetFontInfo(text_page.raw, index, name, len(name), None)
    return b"bold" in name.value.lower()


def _find_tagged_headings(page: Any) -> dict[int, int]:
    """Return, by the id of marked content, the level of the heading that the structure tree puts it in."""
    tree = raw.FPDF_StructTree_GetForPage(page.raw)
    if not tree:
        return {}
    try:
        roots = (
            raw.FPDF_StructTree_GetChildAtIndex(tree, n)
            for n in range(raw.FPDF_StructTree_CountChildren(tree))
        )
        return dict(pair for root in roots if root for pair in _walk(root, None))
    finally:
        raw.FPDF_StructTree_Close(tree)


def _walk(element: Any, level: int | None) -> Iterator[tuple[int, int]]:
    name = ctypes.create_string_buffer(32)
    size = raw.FPDF_StructElement_GetType(element, name, len(name))
    level = _HEADING_TAGS.get(name.raw[:size].decode("utf-16-le", "replace").rstrip("\0"), level)
    for index in range(raw.FPDF_StructElement_CountChildren(element)):
        if child := raw.FPDF_StructElement_GetChildAtIndex(element, index):
            yield from _walk(child, level)
        elif (
            level is not None
            and (mark := raw.FPDF_StructElement_GetChildMarkedContentID(element, index)) >= 0
        ):
            yield mark, level
