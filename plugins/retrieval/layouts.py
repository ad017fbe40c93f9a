"""Parses raw records: FlagEmbedding's groups, sentence-transformers' pairs and triplets, and plain text."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args

import msgspec

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.fields import describe_keys, describe_value, parse_bool, parse_text
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document
from headrace.plugins.retrieval.records import DataType, Group

Record = Mapping[str, Any]

_NUMBERED_NEGATIVE = re.compile(r"negative_\d+")


def parse_record(record: Record, notes: Notes) -> Group | Document:
    """Return a record with a query as a `Group`, and one with only a text as a `Document` to crop.

    A null value counts as absent, and blank passages are left out. Raise `Invalid` for a malformed record,
    and `Drop` for a pair whose `label` says that it is unrelated.
    """
    query_key = _find_key(record, "query", "anchor")
    if query_key is None and _find_key(record, *TEXT_KEYS):
        return parse_document(record)
    if query_key is None:
        advice = "Name its keys with `fields`, such as `fields: {query: question, pos: passage}`"
        raise Invalid("unknown layout", f"{describe_keys(record)}. {advice}")
    query = parse_text(record[query_key], f"`{query_key}`")
    if not query.strip():
        raise Invalid("empty query", f"`{query_key}` has no text")

    positive_texts = _read_texts(record, _find_key(record, "pos", "positive"))
    positives = _attach_scores(record, positive_texts, "pos_scores")
    negative_keys = [_find_key(record, "neg", "negative"), *filter(_NUMBERED_NEGATIVE.fullmatch, record)]
    negative_texts = [text for key in negative_keys for text in _read_texts(record, key)]
    negatives = _attach_scores(record, negative_texts, "neg_scores")
    if negatives and positives and (positives[0][1] is None) != (negatives[0][1] is None):
        raise Invalid("scores do not match passages", "give both `pos_scores` and `neg_scores`, or neither")
    num_passages = len(positives) + len(negatives)
    positives = [(text, score) for text, score in positives if text.strip()]
    negatives = [(text, score) for text, score in negatives if text.strip()]
    if not positives:
        raise Invalid("no positive", f"`pos` or `positive` has no text; {describe_keys(record)}")
    if record.get("label") in (False, "0", "0.0") or parse_bool(record.get("label")) is False:
        raise Drop("pair labelled as unrelated", "its `label` is 0 or false")
    notes["empty passages, left out"] += num_passages - len(positives) - len(negatives)

    data_type: Any = record.get("type") or "normal"
    if data_type not in get_args(DataType):
        raise Invalid("unknown type", f"{data_type!r} is not one of {', '.join(get_args(DataType))}")
    return Group(
        query,
        positives=[text for text, _ in positives],
        negatives=[text for text, _ in negatives],
        positive_scores=[score for _, score in positives if score is not None],
        negative_scores=[score for _, score in negatives if score is not None],
        prompt=None if record.get("prompt") is None else parse_text(record["prompt"], "`prompt`"),
        answer=parse_text(record.get("answer"), "`answer`"),
        negative_answers=[text for text in _read_texts(record, "neg_answer") if text.strip()],
        data_type=data_type,
        batch_size=_read_size(record, "batch_size"),
        group_size=_read_size(record, "train_group_size"),
    )


def _find_key(record: Record, *keys: str) -> str | None:
    """Return the first of `keys` whose value in the record is not null, or None."""
    return next((key for key in keys if record.get(key) is not None), None)


def _decode_list(value: Any) -> Any:
    """Decode a list that is written as JSON text, as in a CSV cell. Return any other value unchanged."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _read_texts(record: Record, key: str | None) -> list[str]:
    """Return the texts under `key`, which may hold a list, one text or nothing."""
    value = _decode_list(record.get(key)) if key else None
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    return [parse_text(item, f"an item of `{key}`") for item in items]


def _attach_scores(record: Record, texts: list[str], key: str) -> list[tuple[str, float | None]]:
    """Pair each text with its teacher score under `key`, or with None if the record has no scores there."""
    scores = _decode_list(record.get(key))
    if scores in (None, ""):
        return [(text, None) for text in texts]
    if not isinstance(scores, list):
        scores = [scores]
    if len(scores) != len(texts):
        raise Invalid("scores do not match passages", f"`{key}` has {len(scores)} for {len(texts)} passages")
    try:
        numbers = [float(score) for score in scores]
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not all(abs(number) < 1e30 for number in numbers):  # false for NaN, and well within float32
        raise Invalid("score is not a number", f"in `{key}`")
    return list(zip(texts, numbers, strict=True))


def _read_size(record: Record, key: str) -> int:
    """Return the positive integer under `key`, or 0 if the record has none."""
    value = record.get(key)
    if value in (None, ""):
        return 0
    if not re.fullmatch(r"[1-9]\d{0,5}(\.0)?", str(value)):
        raise Invalid("bad size", f"`{key}` is {describe_value(value)}, not a whole number from 1 up")
    return int(float(value))
