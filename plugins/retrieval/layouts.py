"""Reads FlagEmbedding's groups, the pairs and triplets of sentence-transformers, and unlabelled text."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

import msgspec

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.fields import describe, flag_of, keys_of, text_of
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document
from headrace.plugins.retrieval.records import DataType, Group

Record = Mapping[str, Any]

_NUMBERED_NEGATIVE = re.compile(r"negative_\d+")


def parse_record(record: Record, notes: Notes) -> Group | Document:
    query_key = _present(record, "query", "anchor")
    if query_key is None and _present(record, *TEXT_KEYS):
        return parse_document(record)
    if query_key is None:
        advice = "Name its keys with `fields`, such as `fields: {query: question, pos: passage}`"
        raise Invalid("unknown layout", f"{keys_of(record)}. {advice}")
    query = text_of(record[query_key], f"`{query_key}`")
    if not query.strip():
        raise Invalid("empty query", f"`{query_key}` has no text")

    positives = _scored(record, _texts(record, _present(record, "pos", "positive")), "pos_scores")
    negative_keys = [_present(record, "neg", "negative"), *filter(_NUMBERED_NEGATIVE.fullmatch, record)]
    negatives = _scored(record, [text for key in negative_keys for text in _texts(record, key)], "neg_scores")
    if negatives and positives and (positives[0][1] is None) != (negatives[0][1] is None):
        raise Invalid("scores do not match passages", "give both `pos_scores` and `neg_scores`, or neither")
    size = len(positives) + len(negatives)
    positives, negatives = ([pair for pair in pairs if pair[0].strip()] for pairs in (positives, negatives))
    if not positives:
        raise Invalid("no positive", f"`pos` or `positive` has no text; {keys_of(record)}")
    if record.get("label") in (False, "0", "0.0") or flag_of(record.get("label")) is False:
        raise Drop("pair labelled as unrelated", "its `label` is 0 or false")
    notes["empty passages, left out"] += size - len(positives) - len(negatives)

    data_type: Any = record.get("type") or "normal"
    if data_type not in get_args(DataType):
        raise Invalid("unknown type", f"{data_type!r} is not one of {', '.join(get_args(DataType))}")
    return Group(
        query,
        positives=[text for text, _ in positives],
        negatives=[text for text, _ in negatives],
        positive_scores=[score for _, score in positives if score is not None],
        negative_scores=[score for _, score in negatives if score is not None],
        prompt=None if record.get("prompt") is None else text_of(record["prompt"], "`prompt`"),
        answer=text_of(record.get("answer"), "`answer`"),
        negative_answers=[text for text in _texts(record, "neg_answer") if text.strip()],
        data_type=data_type,
        batch_size=_count(record, "batch_size"),
        group_size=_count(record, "train_group_size"),
    )


def _present(record: Record, *keys: str) -> str | None:
    return next((key for key in keys if record.get(key) is not None), None)


def _cell(value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _texts(record: Record, key: str | None) -> list[str]:
    value = _cell(record.get(key)) if key else None
    listed = value if isinstance(value, list) else [] if value is None else [value]
    return [text_of(each, f"an item of `{key}`") for each in listed]


def _scored(record: Record, texts: list[str], key: str) -> list[tuple[str, float | None]]:
    scores = _cell(record.get(key))
    if scores in (None, ""):
        return [(text, None) for text in texts]
    scores = scores if isinstance(scores, list) else [scores]
    if len(scores) != len(texts):
        raise Invalid("scores do not match passages", f"`{key}` has {len(scores)} for {len(texts)} passages")
    try:
        numbers = [float(score) for score in scores]
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not all(abs(number) < 1e30 for number in numbers):
        raise Invalid("score is not a number", f"in `{key}`")
    return list(zip(texts, numbers, strict=True))


def _count(record: Record, key: str) -> int:
    value = record.get(key)
    if value in (None, ""):
        return 0
    if not re.fullmatch(r"[1-9]\d{0,5}(\.0)?", str(value)):
        raise Invalid("bad size", f"`{key}` is {describe(value)}, not a whole number from 1 up")
    return int(float(value))
