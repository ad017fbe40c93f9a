"""Parses raw records: groups, pairs and triplets in the main tools' spellings, and plain text."""

import math
import re
from typing import Any, get_args

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.fields import RawRecord
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document
from headrace.plugins.raw import RawObject
from headrace.plugins.retrieval.records import DataType, Group, Question
from headrace.plugins.values import describe_value, parse_bool, parse_number, parse_text
from headrace.strings.literals import decode_cell, to_float

# FlagEmbedding's keys come first, then those of sentence-transformers, Tevatron, DPR and ms-swift.
_POSITIVE_KEYS = ("pos", "positive", "positives", "positive_passages", "positive_ctxs", "positive_messages")
_NEGATIVE_KEYS = (
    *("neg", "negative", "negatives", "hard_negative", "hard_negatives", "negative_passages"),
    *("hard_negative_ctxs", "negative_ctxs", "negative_messages", "rejected_response"),
)
_NUMBERED_NEGATIVE = re.compile(r"(hard_)?neg(ative)?_?\d+")
_QUERY_KEYS_BY_POSITIVE = {"positive_ctxs": "question", "positive_messages": "messages"}
_SCORE_KEYS = ("label", "score")
_UNFINISHED_LIST = re.compile(r"""\[['"].*(['"],?\s+\.\.\.,?\s+['"]|\.\.\.\Z)""", re.DOTALL)
"""A list that NumPy or pandas has abbreviated."""


def parse_record(record: RawRecord, min_score: float, notes: Notes) -> Group | Document | Question:
    """Return a record with a query as a `Group`, and one with only a text as a `Document` to crop.

    A query with a `document` or an `answer`, and no positive, is a `Question` for the job's documents.
    A null value counts as absent, and blank passages are left out. Raise `Invalid` for a malformed record,
    and `Drop` for a pair whose label or score says that it is unrelated.
    """
    positive_key = record.find(_POSITIVE_KEYS) or "pos"
    query_key = record.find(("query", "anchor", _QUERY_KEYS_BY_POSITIVE.get(positive_key, "query")))
    if query_key is None and record.keys() >= {"sentence1", "sentence2"} and record.find(_SCORE_KEYS):
        query_key, positive_key = "sentence1", "sentence2"
    if "text" in record.fields and "query" not in record.fields:
        query_key = None
    if query_key is None and record.find(TEXT_KEYS):
        return parse_document(record)
    if query_key is None:
        advice = "Name its keys with `fields`, such as `fields: {query: question, pos: passage}`"
        raise Invalid("unknown layout", f"{record.describe()}. {advice}")
    query = (
        "\n".join(_pop_texts(record, query_key)) if query_key == "messages" else record.pop_text(query_key)
    )
    if not query.strip():
        raise Invalid("empty query", f"`{record.spell(query_key)}` has no text")

    if positive_key not in record and (record.keys() & {"document", "answer"}):
        paths, quotes = (
            [text for text in _pop_texts(record, key) if text.strip()] for key in ("document", "answer")
        )
        return Question(query, paths, quotes)
    positives = _attach_scores(record, _pop_texts(record, positive_key), "pos_scores")
    negatives = _attach_scores(
        record,
        [text for key in _list_negative_keys(record) for text in _pop_texts(record, key)],
        "neg_scores",
    )
    if negatives and positives and (positives[0][1] is None) != (negatives[0][1] is None):
        raise Invalid("scores do not match passages", "give both `pos_scores` and `neg_scores`, or neither")
    num_passages = len(positives) + len(negatives)
    positives = [(text, score) for text, score in positives if text.strip()]
    negatives = [(text, score) for text, score in negatives if text.strip()]
    if not positives:
        raise Invalid("no positive", f"`{record.spell(positive_key)}` has no text; {record.describe()}")
    _check_related(record, min_score, notes, has_negatives=bool(negatives))
    notes["empty passages, left out"] += num_passages - len(positives) - len(negatives)

    data_type: Any = record.pop("type", None) or "normal"
    if data_type not in get_args(DataType):
        raise Invalid("unknown type", f"{data_type!r} is not one of {', '.join(get_args(DataType))}")
    return Group(
        query,
        positives=[text for text, _ in positives],
        negatives=[text for text, _ in negatives],
        positive_scores=[score for _, score in positives if score is not None],
        negative_scores=[score for _, score in negatives if score is not None],
        prompt=record.pop_text("prompt") if record.find(["prompt"]) else None,
        answer=record.pop_text("answer"),
        negative_answers=[text for text in _pop_texts(record, "neg_answer") if text.strip()],
        data_type=data_type,
        batch_size=_pop_size(record, "batch_size"),
        group_size=_pop_size(record, "train_group_size"),
    )


def _list_negative_keys(record: RawRecord) -> list[str]:
    """Return the keys that hold negatives. A mapped `neg`, or one with scores, is the only list of them."""
    is_chosen = "neg" in record.fields or (record.get("neg") and record.get("neg_scores"))
    keys = ["neg"] if is_chosen else [key for key in _NEGATIVE_KEYS if key in record]
    keys = [key for key in keys if key in ("neg", "negative") or not _holds_ids(record[key])]
    return [*keys, *filter(_NUMBERED_NEGATIVE.fullmatch, record)]


def _holds_ids(value: Any) -> bool:
    """Return whether a value is a count or a list of ids, which then stays unread."""
    value = decode_cell(value)
    return type(value[0] if isinstance(value, list) and value else value) is int


def _check_related(record: RawRecord, min_score: float, notes: Notes, *, has_negatives: bool) -> None:
    """Pop the label or score, and raise `Drop` if it says that the positive is none.

    Beside negatives it is a margin, as in sentence-transformers, which only has to be above 0.
    """
    key = "score" if "score" in record.fields else record.find(_SCORE_KEYS)
    if key is None:
        return
    label = f"`{record.spell(key)}`"
    flag = parse_bool(record[key])
    try:
        score = parse_number(record[key] if flag is None else flag, label)
    except Invalid:
        if key in record.fields or re.fullmatch(r"[-+\d,. %]+", str(record[key])):
            raise
        return  # such as the name of a class. It stays unread.
    del record[key]
    if score is None:
        return
    if score <= 0 if has_negatives or flag is not None else score < min_score:
        limit = "" if has_negatives or flag is not None else f", below `min_score: {min_score:g}`"
        raise Drop("pair labelled as unrelated", f"its {label} is {score:g}{limit}")
    if score > 1 > min_score and not has_negatives:
        notes[f"pairs with a score above 1; check that `min_score: {min_score:g}` suits their scale"] += 1


def _pop_texts(record: RawObject, key: str) -> list[str]:
    """Pop the texts under `key`, which may hold a list, one text or nothing."""
    raw = record.pop(key, None)
    if raw is None:
        return []
    value = decode_cell(raw) if isinstance(raw, str) and raw.lstrip().startswith("[") else raw
    if isinstance(value, str) and _UNFINISHED_LIST.match(value):
        raise Invalid(
            "abbreviated list", f"`{record.spell(key)}` was saved with `...` in place of some items"
        )
    items, suffix = (value, "[]") if isinstance(value, list) else ([value], "")
    return [item if type(item) is str else _read_passage(record, key, suffix, item) for item in items]


def _read_passage(record: RawObject, key: str, suffix: str, item: Any) -> str:
    """Return a passage that is a number, an object with a text, or ms-swift's list of messages."""
    if isinstance(item, list) and item and all(isinstance(message, dict) for message in item):
        return "\n".join(_read_passage(record, key, f"{suffix}[]", message) for message in item)
    if not (isinstance(item, dict) and item.keys() & TEXT_KEYS):
        return parse_text(item, f"an item of `{record.spell(key)}`")
    passage = record.open(item, key, suffix)
    passage.discard("role")
    return f"{passage.pop_text('title')} {passage.pop_text(passage.find(TEXT_KEYS) or 'text')}".strip()


def _attach_scores(record: RawObject, texts: list[str], key: str) -> list[tuple[str, float | None]]:
    """Pair each text with its teacher score under `key`, or with None if the record has no scores there."""
    scores = decode_cell(record.pop(key, None))
    if scores in (None, ""):
        return [(text, None) for text in texts]
    if not isinstance(scores, list):
        scores = [scores]
    if len(scores) != len(texts):
        detail = f"`{record.spell(key)}` has {len(scores)} for {len(texts)} passages"
        raise Invalid("scores do not match passages", detail)
    try:
        numbers = [to_float(score) for score in scores]
    except (TypeError, ValueError, OverflowError):
        numbers = [math.nan]
    if not all(abs(number) < 1e30 for number in numbers):  # false for NaN, and well within float32
        raise Invalid("score is not a number", f"in `{record.spell(key)}`")
    return list(zip(texts, numbers, strict=True))


def _pop_size(record: RawObject, key: str) -> int:
    """Pop the positive integer under `key`, or return 0 if the record has none."""
    value = record.pop(key, None)
    if value in (None, ""):
        return 0
    if not re.fullmatch(r"[1-9]\d{0,5}(\.0)?", str(value)):
        detail = f"`{record.spell(key)}` is {describe_value(value)}, not a whole number from 1 up"
        raise Invalid("bad size", detail)
    return int(float(value))
