"""Reads the pieces of a judged collection into Arrow tables, a part at a time. Ids are always strings."""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from headrace.plugin import Invalid, Piece
from headrace.plugins.fields import as_object, describe, keys_of, text_of
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.sources import formats
from headrace.plugins.sources.streams import ENCODING_HINT
from headrace.shards.shard import put_table
from headrace.steps.stage import PartContext, Step

SCHEMA = pa.schema(
    {
        "role": pa.string(),  # corpus, queries, qrels:SPLIT, or fault
        "piece": pa.uint32(),
        "line": pa.uint32(),
        "id": pa.string(),  # a document's or query's; for a fault, its reason
        "text": pa.large_string(),  # for a judgment, its document's id; for a fault, its detail
        "key": pa.uint64(),
        "grade": pa.int32(),
    }
)

_IDS = {
    "corpus": ("id", "docid", "corpusid", "documentid", "pid", "docno"),
    "queries": ("id", "queryid", "qid", "topic"),
}
_TEXTS = ("text", "contents", "content", "body", "passage", "query", "question")
_GRADES = ("score", "grade", "relevance", "rel", "label")
_NUMBER = re.compile(r"[-+]?\d{1,9}(\.\d*)?([eE][-+]?\d\d?)?")


class Tabulate(Step):
    name = "read"

    def settings(self) -> object:
        return None

    def build(self, context: PartContext) -> str:
        rows = []
        for number, piece in enumerate(context.store.get_value(context.part.data, list[Piece])):
            role, _, form = piece.format.rpartition(" ")
            for place, (line, raw) in enumerate(_records(form, piece.data)):
                try:
                    if isinstance(raw, Invalid):
                        raise raw
                    if not role.startswith("qrels"):
                        name, text = _text(role, raw)
                        rows.append((role, number, line, name, text, text_key(text), 0))
                    elif not (form == "first-lines" and place == 0 and _is_header(raw)):
                        query, document, grade = parse_judgment(raw)
                        rows.append((role, number, line, query, document, 0, grade))
                except Invalid as why:
                    rows.append(("fault", number, line, why.reason, why.detail, 0, 0))
        columns = zip(*rows, strict=True) if rows else [()] * len(SCHEMA)
        return put_table(context.store, pa.table(list(map(list, columns)), schema=SCHEMA))


def has_header(head: bytes) -> bool:
    """Whether one of a file's first lines names its columns, which may then stand in any order."""
    for line in head[:2000].decode(errors="replace").splitlines()[:8]:
        names = {_plain(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)}
        if not (names.isdisjoint(_IDS["corpus"] + _IDS["queries"]) or names.isdisjoint(_TEXTS + _GRADES)):
            return True
    return False


def _records(form: str, data: bytes) -> Iterator[tuple[int, object]]:
    if not form.endswith("lines"):
        yield from formats.read(Piece(form, data))
        return
    for number, line in enumerate(data.split(b"\n")):
        try:
            if line.strip():
                yield number, line.decode()
        except UnicodeDecodeError:
            yield number, Invalid("not UTF-8", ENCODING_HINT)


def _text(role: str, raw: object) -> tuple[str, str]:
    """A document's text is its title, a space, and its text."""
    if isinstance(raw, str):
        name, *parts = raw.split("\t")
        if not parts:
            raise Invalid("malformed row", "expected an id, a tab and the text")
        return _id(name), " ".join(parts).strip()
    record = _by_plain_names(raw)
    if not record.keys() & {*_TEXTS, "title"}:
        raise Invalid("no text", keys_of(record))
    title = text_of(record.get("title"), "`title`") if role == "corpus" else ""
    return _id(_first(record, _IDS[role])), f"{title} {text_of(_first(record, _TEXTS), '`text`')}".strip()


def parse_judgment(raw: object) -> tuple[str, str, int]:
    if isinstance(raw, str):
        cells: list[Any] = _cells(raw)
        if len(cells) not in (3, 4):
            expected = "`query document grade` or `query 0 document grade`"
            raise Invalid("malformed judgment", f"it has {len(cells)} columns; expected {expected}")
        query, document, grade = cells[0], cells[-2], cells[-1]
    else:
        record = _by_plain_names(raw)
        query, document = (_first(record, _IDS[role][1:]) for role in ("queries", "corpus"))
        grade = _first(record, _GRADES)
        grade = grade.strip() if isinstance(grade, str) else grade
    if not _NUMBER.fullmatch(str(grade)) or float(grade) % 1 or abs(float(grade)) >= 1e9:
        raise Invalid("malformed judgment", f"the grade {grade!r} is not a whole number")
    return _id(query), _id(document), int(float(grade))


def _cells(line: str) -> list[str]:
    """Only tabs part the cells of a line that has enough of them, so an id there may hold a space."""
    cells = line.strip().split("\t")
    return [cell.strip().strip('"') for cell in (cells if len(cells) > 2 else line.split())]


def _is_header(raw: object) -> bool:
    return isinstance(raw, str) and not any(character.isdigit() for character in raw)


def _by_plain_names(raw: object) -> dict[str, Any]:
    return {_plain(key): value for key, value in as_object(raw).items()}


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _id(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise Invalid("no id", f"the id is {'empty' if isinstance(value, str) else describe(value)}")
    return str(value).strip()
