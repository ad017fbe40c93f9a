"""The format of a retrieval shard, and the functions that write and read it.

Each row is one group. It holds the query and the answers as token ids, and the passages as keys into the
tables that passages.py stores.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from headrace.errors import JobError
from headrace.manifest import Manifest
from headrace.plugin import Drop, Notes, Tokenized
from headrace.plugins.retrieval.batching import DROPPED_BUCKET
from headrace.plugins.retrieval.records import Frame, Sample, text_key
from headrace.plugins.retrieval.settings import SearchOptions
from headrace.plugins.retrieval.tokenizer import Tokenizer
from headrace.shards import Shard, groups
from headrace.store import Store


class ShardRow(msgspec.Struct):
    """One row of a retrieval shard. The fields are its columns, in order."""

    query: str
    """The query's text, or the empty string for a document to crop."""
    query_frame: Frame
    passage_frame: Frame
    positives: list[int]
    """The text keys of the positives."""
    negatives: list[int]
    """The text keys of the record's negatives, and then of the mined ones."""
    scores: list[float]
    """The teacher's score for each positive and then each negative, or NaN where there is none."""
    answers: list[str]
    """The answer and then the negative answers. Empty if the record has no answer."""
    input_ids: list[list[int]]
    """The ids of the query and then of each of `answers`. For a document to crop, five lists: the document,
    the ids before and after its query span, and the ids before and after its passage span."""
    crop: int
    """The most tokens in a cropped span, or 0 if the row is not a document to crop."""
    group_size: int
    """The number of passages to sample: one positive, and the rest negatives."""
    in_batch: bool
    """Whether the query is also scored against in-batch negatives."""
    bucket: int
    """Unless batches are mixed, all rows of a step have the same bucket."""
    batch_rows: int
    """The bucket's batch size, or 0 for `rows_per_step // batch_divisor`."""
    batch_divisor: int
    query_id: str
    """`Group.id`."""
    judged: list[str]
    """The ids of the documents that a collection's qrels judge for it, or that a question names."""
    grades: list[int]
    """The relevance grade of each of `judged`."""
    min_grade: int
    """The lowest grade that counts as relevant."""
    length: int = 1
    """Always 1, since a group takes one row of a batch."""
    targets: int = 1
    """Always 1, since the loss is a mean over queries."""


def _build_schema(token_type: pa.DataType) -> pa.Schema:
    """Return the Arrow schema of `ShardRow`. Columns that are not listed here are uint32."""
    types = {
        **dict.fromkeys(("query_frame", "passage_frame", "answers", "judged"), pa.list_(pa.string())),
        **dict.fromkeys(("positives", "negatives"), pa.list_(pa.uint64())),
        **dict.fromkeys(("query", "query_id"), pa.string()),
        "scores": pa.list_(pa.float32()),
        "input_ids": pa.list_(pa.list_(token_type)),
        "grades": pa.list_(pa.int32()),
        "in_batch": pa.bool_(),
        "bucket": pa.uint64(),
    }
    return pa.schema({name: types.get(name, pa.uint32()) for name in ShardRow.__struct_fields__})


def read_row(shard: Shard, index: int) -> ShardRow:
    return msgspec.convert(shard.table.slice(index, 1).to_pylist()[0], ShardRow)


def read_rows(store: Store, shard_groups: Sequence[groups.Group]) -> Iterator[ShardRow]:
    """Yield the selected rows of a manifest's groups of shards, such as those of one split."""
    for group in shard_groups:
        for shard, rows in groups.GroupReader(store, group).iter_shards():
            yield from msgspec.convert(shard.table.take(rows).to_pylist(), list[ShardRow])


def read_record_ids(store: Store, shard_groups: Sequence[groups.Group]) -> Iterator[str]:
    """Yield the `record_id` of each row that `read_rows` yields, in hexadecimal."""
    for group in shard_groups:
        for shard, rows in groups.GroupReader(store, group).iter_shards():
            yield from (shard.value("record_id", row).hex() for row in rows.tolist())


def check_teacher_scores(store: Store, manifest: Manifest) -> None:
    """Raise `JobError` unless at least one training group has scores to distil from."""
    if not any(
        row.scores and not math.isnan(row.scores[0]) for row in read_rows(store, manifest.groups("train"))
    ):
        raise JobError("train.distill: no group has scores. Name a `teacher` to add them.")


def tokenize(
    store: Store,
    recipe: Mapping[str, Any],
    options: SearchOptions,
    samples: list[Sample],
    notes: Notes,
    exact: bool,
) -> Tokenized:
    """Turn one part's samples into the rows of a shard, as `Kind.tokenize` describes.

    All queries and answers are encoded in one call, and all documents to crop in another. Passages are not
    encoded here, since the `passages` stage has done that.
    """
    tokenizer = Tokenizer(store, recipe)
    query_texts = [
        (sample.query_frame, text)
        for sample in samples
        if not sample.group.crop
        for text in (sample.group.query, *_list_answers(sample))
    ]
    queries, is_truncated = tokenizer.encode(query_texts, recipe["query_len"], exact=exact)
    notes["queries and answers truncated to query_len"] += int(is_truncated.sum())
    # A span has its leading space in its first token, so an instruction's trailing space must not be one.
    crop_texts = [
        text.rstrip(" ") for sample in samples if sample.group.crop for text in _list_crop_texts(sample)
    ]
    crops = tokenizer.encode_plain(crop_texts, exact=exact)
    query_ids = (queries.ids_at(n).tolist() for n in range(len(query_texts)))
    crop_ids = (crops.ids_at(n).tolist() for n in range(len(crop_texts)))

    rows: dict[int, ShardRow] = {}
    drops: dict[int, Drop] = {}
    for index, sample in enumerate(samples):
        if sample.group.crop:
            ids = [next(crop_ids)]
            for _ in ("query", "passage"):
                ids.append(tokenizer.prefix + next(crop_ids))
                ids.append(next(crop_ids) + tokenizer.suffix)
        else:
            ids = [next(query_ids) for _ in range(1 + len(_list_answers(sample)))]
        if sample.bucket == DROPPED_BUCKET:
            drops[index] = Drop("small source", "its file has fewer groups than `small_sources` asks")
        elif sample.group.crop and len(ids[0]) < 2:
            drops[index] = Drop("too short to crop", f"it has {len(ids[0])} tokens")
        else:
            rows[index] = _build_row(sample, ids, options)
    max_id = max([queries.ids.max(initial=0), crops.ids.max(initial=0), *tokenizer.prefix, *tokenizer.suffix])
    token_type = pa.from_numpy_dtype(np.min_scalar_type(int(max_id)))
    table = pa.Table.from_pylist(msgspec.to_builtins(list(rows.values())), _build_schema(token_type))
    return Tokenized(table, list(rows), drops, queries.has_mismatch or crops.has_mismatch)


def _list_answers(sample: Sample) -> list[str]:
    """Return the answer and then the negative answers, or nothing if the answer is blank."""
    return [sample.group.answer, *sample.group.negative_answers] if sample.group.answer.strip() else []


def _list_crop_texts(sample: Sample) -> tuple[str, ...]:
    """Return the five texts of a document to crop, in the order of `ShardRow.input_ids`."""
    query, passage = sample.query_frame, sample.passage_frame
    return sample.group.query, query.before, query.after, passage.before, passage.after


def _build_row(sample: Sample, input_ids: list[list[int]], options: SearchOptions) -> ShardRow:
    group = sample.group
    negatives = [*map(text_key, group.negatives), *sample.mined]
    scores = [*group.positive_scores, *group.negative_scores]
    group_size = group.group_size or options.group_size
    if not negatives:
        group_size = 1
    elif group.data_type == "only_1neg":
        group_size = 2
    elif group.data_type == "symmetric_class":
        group_size = min(group_size, len(negatives) + 1)
    return ShardRow(
        query="" if group.crop else group.query,
        query_frame=sample.query_frame,
        passage_frame=sample.passage_frame,
        positives=list(map(text_key, group.positives)),
        negatives=negatives,
        scores=scores + [math.nan] * (len(group.positives) + len(negatives) - len(scores)),
        answers=_list_answers(sample),
        input_ids=input_ids,
        crop=group.crop,
        group_size=group_size,
        in_batch=sample.in_batch,
        bucket=sample.bucket,
        batch_rows=sample.batch_rows,
        batch_divisor=sample.batch_divisor,
        query_id=group.id,
        judged=list(group.judgments),
        grades=list(group.judgments.values()),
        min_grade=options.min_grade,
    )
