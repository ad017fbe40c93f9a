"""Heuristics that the kinds share in `recognise`, which tells `headrace init` how to train on a file."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from headrace.plugin import Drop, Invalid, Kind, Notes, Peek
from headrace.plugins.scorers.exact_match import are_labels
from headrace.strings.keys import to_snake_case

RecordT = TypeVar("RecordT")

SMALL_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGE_LR = 1e-4
"""`Guess.lr` for prose, where more would wear down what the model knows."""
PROVENANCE_KEYS = ("source", "url", "id", "date", "author", "title", "lang", "language", "license", "split")

_MAX_UNSPLIT_CHARS = 1 << 15
_MAX_MEAN_PARAGRAPH_CHARS = 1 << 13


def try_parse(kind: type[Kind[RecordT, Any]], peek: Peek, **options: Any) -> list[RecordT]:
    """Parse the sampled records with these source options. Return none if more than half are invalid."""
    source_options = kind.Options(**options)
    records = []
    invalid_count = 0
    raws = [each for raw in peek.records for each in kind.unbundle(raw) or [raw]]
    for raw in raws:
        try:
            records.append(kind.parse(raw, source_options, Notes()))
        except Drop as drop:
            invalid_count += isinstance(drop, Invalid)
    return records if 2 * invalid_count <= len(raws) else []


def guess_fields(peek: Peek, **candidates: Sequence[str]) -> dict[str, str]:
    """Map each field to the first of its candidate keys that the records have. Return {} if one has none."""
    keys = {to_snake_case(key): key for key in collect_keys(peek)}
    fields = {
        field: next((keys[name] for name in names if name in keys), "") for field, names in candidates.items()
    }
    return fields if all(fields.values()) else {}


def describe_unused_keys(peek: Peek, fields: Mapping[str, str]) -> str:
    """Return a remark that lists the keys that a guessed `fields` leaves out, or "" if there are none."""
    unused = [repr(key) for key in collect_keys(peek) if key not in fields.values()]
    return f"`fields` is a guess, and does not name {', '.join(unused[:8])}." if unused else ""


def describe_unused_labels(peek: Peek) -> str:
    """Return a remark on the keys of plain documents that may be labels, or "" if there are none."""
    rows = [record for record in peek.records if isinstance(record, dict)]
    keys = [
        repr(key)
        for key in collect_keys(peek)
        if to_snake_case(key) not in (*PROVENANCE_KEYS, "text")
        and are_recurring_labels([str(row[key]) for row in rows if key in row])
    ]
    advice = "To train a classifier, use `kind: chat` with `fields: {prompt: TEXT, completion: LABEL}`."
    return f"Only its text is trained on, and not {', '.join(keys[:8])}. {advice}" if keys else ""


def are_recurring_labels(texts: Sequence[str]) -> bool:
    """Return whether texts are labels, of which enough recur for that to be no coincidence."""
    return are_labels(texts) and 4 * len(set(texts)) <= 3 * len(texts)


def guess_split_by(peek: Peek) -> dict[str, str]:
    """Return the `split_by` option for a long text or Markdown file, and {} for any other file.

    Splitting it into documents lets some be held out, and lets duplicates be found.
    """
    first = peek.records[0] if len(peek.records) == 1 else None
    text = first.get("text") if isinstance(first, dict) else None
    if not (
        isinstance(text, str)
        and len(text) > _MAX_UNSPLIT_CHARS
        and re.search(r"\.(txt|md)\b", peek.name, re.I)
    ):
        return {}
    paragraph_count = len(re.findall(r"\n[ \t]*\n", text)) + 1
    return {"split_by": "paragraph" if len(text) < _MAX_MEAN_PARAGRAPH_CHARS * paragraph_count else "line"}


def collect_keys(peek: Peek) -> list[str]:
    """Return the distinct keys of the sampled records, in order of first appearance."""
    return list(dict.fromkeys(key for record in peek.records if isinstance(record, dict) for key in record))
