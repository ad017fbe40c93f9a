"""Reads a PDF: joins its lines into paragraphs, and finds its headings by their tags or their type size."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import pypdfium2 as pdfium

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.documents.blocks import Block, Outline
from headrace.plugins.documents.pdf_lines import Line, has_image, read_lines

_ENCRYPTION_ERRORS = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_MIN_HEADING_RATIO = 1.08
_MAX_HEADING_CHARACTERS = 200
_MAX_LINE_SPACING = 1.65  # of the type size; a wider gap starts a paragraph
_MARGIN = 0.09
_PAGE_NUMBER = re.compile(r"[-\u2013 ]*(page )?0( ?(/|of) ?0)?[-\u2013 ]*", re.IGNORECASE)
_BULLET = re.compile(r"^[•◦▪▫■●○‣\x7f\uf0a7\uf0b7]\s*")
_MAX_UNREADABLE_SHARE = 0.3
_UNREADABLE = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")


def read(data: bytes, notes: Notes) -> Outline:
    """Return a PDF's text, without running headers, footers and page numbers."""
    try:
        with closing(pdfium.PdfDocument(data)) as document:
            pages = {number: read_lines(document, number) for number in range(1, len(document) + 1)}
            # A scanner may stamp a date or a page number in the margin.
            bare = (number for number, lines in pages.items() if all(line.margin < _MARGIN for line in lines))
            scanned = [number for number in bare if has_image(document, number)]
    except pdfium.PdfiumError as error:
        if error.err_code in _ENCRYPTION_ERRORS:
            raise Drop("encrypted document", "save a copy without the password") from None
        raise Invalid("broken document", f"it is not a whole PDF file: {error}") from None
    lines = _without_furniture(
        [line for n, lines in pages.items() if n not in scanned for line in lines], notes
    )
    lines = _without_repeated_table_heads(lines, notes)
    text = "".join(line.text for line in lines)
    if scanned and not lines:
        raise Drop("scanned document", "it has only images, so run text recognition on it first")
    if len(_UNREADABLE.findall(text)) > _MAX_UNREADABLE_SHARE * len(text):
        raise Invalid("broken document", "its fonts do not say which letters they draw")
    notes["scanned pages in PDF files, not read"] += len(scanned)
    return Outline("page", list(_join_lines(lines, _find_levels(lines))))


def _without_furniture(lines: list[Line], notes: Notes) -> list[Line]:
    """Leave out page numbers, and what half of the pages repeat at one height in their margin."""
    pages = len({line.page for line in lines})
    marginal = {
        line: (re.sub(r"\d+", "0", line.text), round(line.baseline))
        for line in lines
        if line.margin < _MARGIN and line.tag is None
    }
    counts = Counter(marginal.values())
    furniture = {
        line
        for line, key in marginal.items()
        if _PAGE_NUMBER.fullmatch(key[0]) or counts[key] >= max(pages / 2, 2)
    }
    notes["running headers, footers and page numbers in PDF files, left out"] += len(furniture)
    return [line for line in lines if line not in furniture]


def _without_repeated_table_heads(lines: list[Line], notes: Notes) -> list[Line]:
    """Leave out the bold lines at the top of a page that the page before has too, but no heading."""
    bold = {(line.page, line.text) for line in lines if line.is_bold}
    kept: list[Line] = []
    for line, level in zip(lines, _find_levels(lines), strict=True):
        # After a caption or a heading, it is the head of a new table.
        is_at_top = (
            kept and kept[-1].page < line.page and not (kept[-1].is_bold or kept[-1].text.endswith(":"))
        )
        if not (
            is_at_top
            and line.is_bold
            and not level
            and " " in line.text
            and (line.page - 1, line.text) in bold
        ):
            kept.append(line)
    notes["heads of tables that PDF files repeat on a new page, left out"] += len(lines) - len(kept)
    return kept


def _find_levels(lines: list[Line]) -> list[int]:
    """Return each line's heading level, or 0. Without tags, each size above the body text's is a level."""
    ranks: list[float | None] = [line.tag for line in lines]
    if lines and all(rank is None for rank in ranks):
        sizes = Counter[float]()
        for line in lines:
            sizes[line.size] += len(line.text)
        threshold = _MIN_HEADING_RATIO * sizes.most_common(1)[0][0]
        ranks = [-line.size if line.size > threshold else None for line in lines]
    order = sorted({rank for rank in ranks if rank is not None})
    return [0 if rank is None else order.index(rank) + 1 for rank in ranks]


def _join_lines(lines: list[Line], levels: list[int]) -> Iterator[Block]:
    """Yield the runs of lines of one level that follow each other closely on a page."""
    runs: list[tuple[int, list[Line]]] = []
    for line, level in zip(lines, levels, strict=True):
        last = runs[-1][1][-1] if runs and runs[-1][0] == level else None
        is_close = (
            last
            and last.page == line.page
            and (0 <= last.baseline - line.baseline <= _MAX_LINE_SPACING * max(last.size, line.size))
        )
        if is_close and not _BULLET.match(line.text):
            runs[-1][1].append(line)
        else:
            runs.append((level, [line]))
    for level, run in runs:
        # A hyphen stays, since `time-series` and `fore-cast` look alike at the end of a line.
        text = re.sub(r"(?<=\w-)\n", "", "\n".join(_BULLET.sub("", line.text) for line in run))
        is_short = len(text) <= _MAX_HEADING_CHARACTERS
        yield Block(text.replace("\n", " "), level if is_short else 0, run[0].page)
