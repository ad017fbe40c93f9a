"""File formats, each with a function that cuts a file into pieces and one that reads a piece's records.

A piece has a format of its own, which need not be the file's: CSV, Excel and JSON arrays all give `rows`.
"""

from collections.abc import Callable, Iterator

from headrace.errors import JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.formats import arrow, delimited, json, rows, text, workbook
from headrace.plugins.sources.rewrites import check_not_rewritten
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, open_bytes

FORMATS_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".md": "text",
}
_CUTTERS: dict[str, Callable[[File, FileSettings, Notes], Iterator[tuple[Origin, Piece]]]] = {
    "jsonl": json.cut,
    "json": json.cut,
    "csv": delimited.cut,
    "tsv": delimited.cut,
    "xlsx": workbook.cut,
    "parquet": arrow.cut_parquet,
    "arrow": arrow.cut_arrow,
    "text": text.cut,
}
_READERS: dict[str, Callable[[bytes], Iterator[tuple[int, object]]]] = {
    "jsonl": json.read_lines,
    "rows": rows.read,
    "arrow": arrow.read,
    "file": text.read_file,
    "line": text.read_lines,
    "paragraph": text.read_paragraphs,
}


def cut(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut a file into pieces. Its format is that of the settings, or else of its suffix or its content."""
    with check_not_rewritten(file.name, file.path):
        name = settings.format or FORMATS_BY_SUFFIX.get(file.suffix) or _sniff_format(file)
        yield from _CUTTERS[name](file, settings.model_copy(update={"format": name}), notes)


def read(piece: Piece) -> Iterator[tuple[int, object]]:
    """Yield each record of a piece, or an `Invalid`, after its line or row counted from 0."""
    return _READERS[piece.format](piece.data)


def _sniff_format(file: File) -> str:
    """Recognise Parquet, Excel or JSON by the file's content, or raise `JobError`."""
    with open_bytes(file) as stream:
        head = stream.read(256)
    if head.startswith(b"PAR1"):
        return "parquet"
    if workbook.is_workbook(file):
        return "xlsx"
    if head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n[").startswith(b"{"):
        return "json"
    format_names = ", ".join(_CUTTERS)
    raise JobError(
        f"{file.name}: its name does not tell its format. Give the source a `format`: {format_names}."
    )
