"""A group as a shard holds it: the query and answers as tokens, and the passages as keys."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from headrace.plugin import Drop, Notes, Tokenized
from headrace.plugins.retrieval.batching import DROPPED
from headrace.plugins.retrieval.records import Frame, Sample, text_key
from headrace.plugins.retrieval.settings import RetrievalOptions
from headrace.plugins.retrieval.tokenizer import Tokenizer
from headrace.shards import Shard, groups
from headrace.store import Store


class Stored(msgspec.Struct):
    query: str
    query_frame: Frame
    passage_frame: Frame
    positives: list[int]
    negatives: list[int]
    scores: list[float]
    """A teacher's, for the positives and then the negatives. NaN where there is none."""
    answers: list[str]
    """The answer and then the negative answers, or nothing."""
    input_ids: list[list[int]]
    """The query and then `answers`. To crop: the document, and what goes around its first and second span."""
    crop: int
    group_size: int
    in_batch: bool
    bucket: int
    batch_rows: int
    batch_divisor: int
    query_id: str
    judged: list[str]
    grades: list[int]
    min_grade: int
    length: int = 1
    targets: int = 1


def _schema(token: pa.DataType) -> pa.Schema:
    strings, keys = pa.list_(pa.string()), pa.list_(pa.uint64())
    special = {
        **dict.fromkeys(("query_frame", "passage_frame", "answers", "judged"), strings),
        **dict.fromkeys(("positives", "negatives"), keys),
        **dict.fromkeys(("query", "query_id"), pa.string()),
        "scores": pa.list_(pa.float32()),
        "input_ids": pa.list_(pa.list_(token)),
        "grades": pa.list_(pa.int32()),
        "in_batch": pa.bool_(),
        "bucket": pa.uint64(),
    }
    return pa.schema({name: special.get(name, pa.uint32()) for name in Stored.__struct_fields__})


def read_row(shard: Shard, index: int) -> Stored:
    return msgspec.convert(shard.table.slice(index, 1).to_pylist()[0], Stored)


def read_rows(store: Store, split: Sequence[groups.Group]) -> Iterator[Stored]:
    for group in split:
        for shard, rows in groups.OpenGroup(store, group).by_shard():
            yield from msgspec.convert(shard.table.take(rows).to_pylist(), list[Stored])


def tokenize(
    store: Store,
    recipe: Mapping[str, Any],
    options: RetrievalOptions,
    samples: list[Sample],
    notes: Notes,
    exact: bool,
) -> Tokenized:
    tokenizer = Tokenizer(store, recipe)
    asked = [
        (s.query_frame, text) for s in samples if not s.group.crop for text in (s.group.query, *_answers(s))
    ]
    queries, cut = tokenizer.framed(asked, recipe["query_len"], exact=exact)
    notes["queries and answers truncated to query_len"] += int(cut.sum())
    cropped = [
        (
            s.group.query,
            s.query_frame.before,
            s.query_frame.after,
            s.passage_frame.before,
            s.passage_frame.after,
        )
        for s in samples
        if s.group.crop
    ]
    # A span carries its own leading space, so an instruction's trailing one must not become a token.
    documents = tokenizer.plain([text.rstrip(" ") for texts in cropped for text in texts], exact=exact)
    next_query = (queries.of(number).tolist() for number in range(len(asked)))
    next_document = (documents.of(number).tolist() for number in range(5 * len(cropped)))

    rows: dict[int, Stored] = {}
    drops: dict[int, Drop] = {}
    for number, sample in enumerate(samples):
        if sample.group.crop:
            document, *around = (next(next_document) for _ in range(5))
            ids = [document, tokenizer.prefix + around[0], around[1] + tokenizer.suffix]
            ids += [tokenizer.prefix + around[2], around[3] + tokenizer.suffix]
        else:
            ids = [next(next_query) for _ in range(1 + len(_answers(sample)))]
        if sample.bucket == DROPPED:
            drops[number] = Drop("small source", "its file has fewer groups than `small_sources` asks")
        elif sample.group.crop and len(ids[0]) < 2:
            drops[number] = Drop("too short to crop", f"it has {len(ids[0])} tokens")
        else:
            rows[number] = _stored(sample, ids, options)
    highest = max(
        [queries.ids.max(initial=0), documents.ids.max(initial=0), *tokenizer.prefix, *tokenizer.suffix]
    )
    token = pa.from_numpy_dtype(np.min_scalar_type(int(highest)))
    table = pa.Table.from_pylist(msgspec.to_builtins(list(rows.values())), _schema(token))
    return Tokenized(table, list(rows), drops, queries.suspect or documents.suspect)


def _answers(sample: Sample) -> list[str]:
    return [sample.group.answer, *sample.group.negative_answers] if sample.group.answer.strip() else []


def _stored(sample: Sample, ids: list[list[int]], options: RetrievalOptions) -> Stored:
    group = sample.group
    negatives = [*map(text_key, group.negatives), *sample.mined]
    scores = [*group.positive_scores, *group.negative_scores]
    size = group.group_size or options.group_size
    size = {"only_1neg": 2, "symmetric_class": min(size, len(negatives) + 1)}.get(group.data_type, size)
    return Stored(
        query="" if group.crop else group.query,
        query_frame=sample.query_frame,
        passage_frame=sample.passage_frame,
        positives=list(map(text_key, group.positives)),
        negatives=negatives,
        scores=scores + [math.nan] * (len(group.positives) + len(negatives) - len(scores)),
        answers=_answers(sample),
        input_ids=ids,
        crop=group.crop,
        group_size=size if negatives else 1,
        in_batch=sample.in_batch,
        bucket=sample.bucket,
        batch_rows=sample.batch_rows,
        batch_divisor=sample.batch_divisor,
        query_id=group.id,
        judged=list(group.judgments),
        grades=list(group.judgments.values()),
        min_grade=options.min_grade,
    )
