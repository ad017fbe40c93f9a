"""The guesses about a file that several kinds make for `headrace init`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from headrace.plugin import Drop, Invalid, Kind, Notes, Peek
from headrace.plugins.fields import plain_key

RecordT = TypeVar("RecordT")

SMALL_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LONG_DOCUMENT = 1 << 15
_LONG_PARAGRAPH = 1 << 13


def parsed(kind: type[Kind[RecordT, Any]], peek: Peek, **options: Any) -> list[RecordT]:
    """The records that the kind reads, or none if it finds most of them invalid."""
    records, invalid, chosen = [], 0, kind.Options(**options)
    for raw in peek.records:
        try:
            records.append(kind.parse(raw, chosen, Notes()))
        except Drop as why:
            invalid += isinstance(why, Invalid)
    return records if 2 * invalid <= len(peek.records) else []


def likely_fields(peek: Peek, **names: Sequence[str]) -> dict[str, str]:
    """For each field, the first of its usual names that the records have. Nothing unless all are found."""
    keys = {plain_key(key): key for key in _keys(peek)}
    found = {
        field: next((keys[name] for name in usual if name in keys), "") for field, usual in names.items()
    }
    return found if all(found.values()) else {}


def unused_keys(peek: Peek, fields: Mapping[str, str]) -> str:
    others = [repr(key) for key in _keys(peek) if key not in fields.values()]
    return f"`fields` is a guess, and does not name {', '.join(others[:8])}." if others else ""


def likely_split(peek: Peek) -> dict[str, str]:
    """A long text file is cut into documents, so that some can be held out and duplicates found."""
    first = peek.records[0] if len(peek.records) == 1 else None
    text = first.get("text") if isinstance(first, dict) else None
    if not (
        isinstance(text, str) and len(text) > _LONG_DOCUMENT and re.search(r"\.(txt|md)\b", peek.name, re.I)
    ):
        return {}
    paragraphs = len(re.findall(r"\n[ \t]*\n", text)) + 1
    return {"split_by": "paragraph" if len(text) < _LONG_PARAGRAPH * paragraphs else "line"}


def _keys(peek: Peek) -> list[str]:
    return list(dict.fromkeys(key for record in peek.records if isinstance(record, dict) for key in record))
