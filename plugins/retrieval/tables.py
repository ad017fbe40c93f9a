"""Parses a collection's documents, queries and judgments into one Arrow table for each part.

Ids are always strings, so that `007` and `7` stay distinct.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from headrace.plugin import Drop, Invalid, Notes, Piece
from headrace.plugin.pieces import Edit, edit_lines, encode_piece, read_piece
from headrace.plugins.fields import require_object
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.streams import ENCODING_HINT
from headrace.plugins.values import describe_keys, describe_value, parse_text
from headrace.shards.shard import put_table
from headrace.shards.unread import NOTE_PREFIX, collect_paths
from headrace.steps.stage import PartContext, Step

INVALID_ROLE = "fault"
"""The `role` of a row that could not be parsed."""

SCHEMA = pa.schema(
    {
        "role": pa.string(),  # corpus, queries, qrels:SPLIT, or INVALID_ROLE
        "piece": pa.uint32(),
        "line": pa.uint32(),
        "id": pa.string(),  # for a judgment, its query's id; for an invalid row, the reason
        "text": pa.large_string(),  # for a judgment, its document's id; for an invalid row, the detail
        "key": pa.uint64(),  # the `text_key` of a document or query, and else 0
        "grade": pa.int32(),  # a judgment's relevance grade, and else 0
    }
)

# Column names as `_normalize_name` spells them, in order of preference.
_DOCUMENT_ID_COLUMNS = ("docid", "corpusid", "documentid", "pid", "docno")
_QUERY_ID_COLUMNS = ("queryid", "qid", "topic")
_ID_COLUMNS = {"corpus": ("id", *_DOCUMENT_ID_COLUMNS), "queries": ("id", *_QUERY_ID_COLUMNS)}
_TEXT_COLUMNS = ("text", "contents", "content", "body", "passage", "query", "question")
_GRADE_COLUMNS = ("score", "grade", "relevance", "rel", "label")

_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
"""A cell as pandas or a spreadsheet quotes it."""
_NUMBER = re.compile(r"[-+]?\d{1,9}(\.\d*)?([eE][-+]?\d\d?)?")


class ReadTable(Step):
    """The cached step that parses one part of a collection into a table of `SCHEMA`."""

    name = "read"
    version = 2

    def settings(self) -> object:
        return None

    def build(self, context: PartContext) -> str:
        rows = []
        for number, piece in enumerate(context.store.get_value(context.part.data, list[Piece])):
            role, _, piece_format = piece.format.rpartition(" ")
            for index, (line, raw) in enumerate(_read_records(piece_format, piece.data)):
                try:
                    if isinstance(raw, Invalid):
                        raise raw
                    record = raw if isinstance(raw, str) else _normalize_keys(raw)
                    if not role.startswith("qrels"):
                        text_id, text = _parse_text(role, record, context.notes)
                        rows.append((role, number, line, text_id, text, text_key(text), 0))
                    elif not (piece_format == "first-lines" and index == 0 and _is_qrels_header(raw)):
                        query_id, document_id, grade = parse_judgment(record)
                        rows.append((role, number, line, query_id, document_id, 0, grade))
                    if record and isinstance(record, dict):
                        _count_unread(role, require_object(raw), record, context.notes)
                except Invalid as error:
                    rows.append((INVALID_ROLE, number, line, error.reason, error.detail, 0, 0))
        columns = zip(*rows, strict=True) if rows else [()] * len(SCHEMA)
        return put_table(context.store, pa.table(list(map(list, columns)), schema=SCHEMA))


def _count_unread(role: str, raw: dict[str, Any], unread: dict[str, Any], notes: Notes) -> None:
    """Count the keys that parsing has left in a record. Each path starts with the role of its file."""
    paths: set[str] = set()
    for key in raw:
        if _normalize_name(key) in unread:
            collect_paths(raw[key], f"{role.partition(':')[0]}.{key}", (), paths)
    for path in paths:
        notes[NOTE_PREFIX + path] += 1


def edit_table(piece: Piece, edit: Edit) -> Piece:
    """Edit the texts of a collection's piece, as `Source.edit` does. A row that is left out is removed.

    Ids stay as they are, since the judgments name them.
    """
    role, _, piece_format = piece.format.rpartition(" ")
    if role.startswith("qrels"):
        return piece

    def edit_row(line: int, raw: Any) -> object:
        if isinstance(raw, str):
            text_id, tab, text = raw.partition("\t")
            texts: Any = {"text": text if tab else raw}
            edited: Any = edit(line, texts)
            return edited if isinstance(edited, Drop) else f"{text_id}{tab}" * bool(tab) + edited["text"]
        if not isinstance(raw, dict):
            return edit(line, raw)
        ids = {key: value for key, value in raw.items() if _normalize_name(key) in _ID_COLUMNS[role]}
        edited = edit(line, {key: value for key, value in raw.items() if key not in ids})
        return edited if isinstance(edited, Drop) else ids | edited

    def encode_line(row: object) -> bytes:
        return b"\xff" if isinstance(row, Invalid) else b"" if isinstance(row, Drop) else str(row).encode()

    records = _read_records(piece_format, piece.data)
    if piece_format.endswith("lines"):
        return edit_lines(piece, records, edit_row, encode_line)  # an unreadable line stays one
    rows = ((line, edit_row(line, raw)) for line, raw in records)
    kept = encode_piece(((line, row) for line, row in rows if type(row) is not Drop), Notes())
    return Piece(f"{role} {kept.format}", kept.data)


def has_header(head: bytes) -> bool:
    """Return whether one of a file's first lines names an id column and a text or grade column."""
    for line in head[:2000].decode(errors="replace").splitlines()[:8]:
        names = {_normalize_name(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)}
        has_id = not names.isdisjoint(_ID_COLUMNS["corpus"] + _ID_COLUMNS["queries"])
        if has_id and not names.isdisjoint(_TEXT_COLUMNS + _GRADE_COLUMNS):
            return True
    return False


def _read_records(piece_format: str, data: bytes) -> Iterator[tuple[int, object]]:
    """Yield each raw record of a piece with its line. In the `lines` formats a record is a non-blank line."""
    if not piece_format.endswith("lines"):
        yield from read_piece(Files.read, Piece(piece_format, data), Notes())
        return
    for number, line in enumerate(data.split(b"\n")):
        try:
            if line.strip():
                yield number, line.decode()
        except UnicodeDecodeError:
            yield number, Invalid("not UTF-8", ENCODING_HINT)


def _parse_text(role: str, record: str | dict[str, Any], notes: Notes) -> tuple[str, str]:
    """Return the id and text of a document or query. As in BEIR, a document's title and a space go first."""
    if isinstance(record, str):
        text_id, *cells = record.split("\t")
        if not cells:
            raise Invalid("malformed row", "expected an id, a tab and the text")
        if len(cells) > 1 and sum(bool(cell.strip()) for cell in cells) > 1:
            notes["rows without a header whose several texts are joined"] += 1
        text = " ".join(cells).strip()
        # A text that is merely a quotation keeps its marks.
        if _QUOTED.fullmatch(text) and ('""' in text or _QUOTED.fullmatch(text_id)):
            text = text[1:-1].replace('""', '"')
        return _parse_id(text_id.strip('"')), text
    if not record.keys() & {*_TEXT_COLUMNS, "title"}:
        raise Invalid("no text", describe_keys(record))
    title = parse_text(record.pop("title", None), "`title`") if role == "corpus" else ""
    text_id = _parse_id(_pop_first(record, _ID_COLUMNS[role]))
    text = parse_text(_pop_first(record, _TEXT_COLUMNS), "`text`")
    return text_id, f"{title} {text}".strip()


def parse_judgment(raw: object) -> tuple[str, str, int]:
    """Return a judgment's query id, document id and grade, or raise `Invalid`.

    `raw` is a record with normalised keys, a BEIR line `query document grade`, or a TREC line
    `query 0 document grade`.
    """
    if isinstance(raw, str):
        cells: list[Any] = _split_cells(raw)
        if len(cells) not in (3, 4):
            expected = "`query document grade` or `query 0 document grade`"
            raise Invalid("malformed judgment", f"it has {len(cells)} columns; expected {expected}")
        query_id = cells[0]
        document_id, grade = cells[-2:]
    else:
        record = require_object(raw)
        query_id = _pop_first(record, _QUERY_ID_COLUMNS)
        document_id = _pop_first(record, _DOCUMENT_ID_COLUMNS)
        grade = _pop_first(record, _GRADE_COLUMNS)
        if isinstance(grade, str):
            grade = grade.strip()
    if not _NUMBER.fullmatch(str(grade)) or float(grade) % 1 or abs(float(grade)) >= 1e9:
        raise Invalid("malformed judgment", f"the grade {grade!r} is not a whole number")
    return _parse_id(query_id), _parse_id(document_id), int(float(grade))


def _split_cells(line: str) -> list[str]:
    """Split a qrels line at its tabs, so that ids may hold spaces. With too few tabs, split at whitespace."""
    cells = line.strip().split("\t")
    return [cell.strip().strip('"') for cell in (cells if len(cells) > 2 else line.split())]


def _is_qrels_header(raw: object) -> bool:
    """Return whether a line has no digit, and so cannot be a judgment."""
    return isinstance(raw, str) and not any(character.isdigit() for character in raw)


def _normalize_keys(raw: object) -> dict[str, Any]:
    return {_normalize_name(key): value for key, value in require_object(raw).items()}


@lru_cache(maxsize=1024)
def _normalize_name(name: str) -> str:
    """Return a column name in lower case and without separators, so that `Query ID` equals `query-id`."""
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _pop_first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Pop the value of the first of `keys` that is not null in the record, or return None."""
    return next((record.pop(key) for key in keys if record.get(key) is not None), None)


def _parse_id(value: object) -> str:
    """Return an id as a string, or raise `Invalid`. The numbers 7 and 7.0 both give `7`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise Invalid("no id", f"the id is {'empty' if isinstance(value, str) else describe_value(value)}")
    return str(value).strip()
