"""The retrieval batch, and the collator that builds it."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from headrace.plans.batch import BatchKeys
from headrace.plans.plan import Row
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import read_row
from headrace.plugins.retrieval.sampling import GroupSampler, SampledGroup
from headrace.plugins.retrieval.tokenizer import TokenizedText


class RetrievalBatch(BatchKeys):
    """One step of retrieval groups, on one rank.

    In-batch negatives come from all ranks, so only `texts` and `offset` are local. The other keys describe
    the whole step, and are equal on all ranks. The step's texts have *global indices* from 0, group by
    group: first the query, then its passages, then its answers.
    """

    texts: list[TokenizedText]
    """This rank's texts, unpadded. `texts[n]` has the global index `offset + n`."""
    offset: int
    """The global index of this rank's first text, or 0 if it has none."""
    total: int
    """The number of texts on all ranks."""
    queries: torch.Tensor
    """`[queries]`, int64. The global index of each query."""
    passages: torch.Tensor
    """`[passages]`, int64. The global index of each passage."""
    groups: torch.Tensor
    """`[queries, max group size]`, int64. Indices into `passages`, the positive first, padded with -1."""
    allowed: torch.Tensor
    """`[queries, passages]`, bool. The passages that each query is scored against."""
    teacher: torch.Tensor
    """`[queries, max group size]`, float32. The teacher's score for each entry of `groups`, or NaN."""
    answers: torch.Tensor
    """`[answers]`, int64. The global index of each answer and negative answer."""
    own_answer: torch.Tensor
    """`[queries]`, int64. The index into `answers` of each query's answer, or -1 if it has none."""
    allowed_answers: torch.Tensor
    """`[queries, answers]`, bool. The answers that each query is scored against."""
    denominator: int
    """The number of queries, and at least 1. The loss is divided by it."""
    source: list[int]
    """For each query, the index of its source in the manifest."""


def collate(local_rows: Sequence[Row], step_rows: Sequence[Row], *, sampler: GroupSampler) -> RetrievalBatch:
    """Sample a group for every row of the step, and load the texts of this rank's rows.

    Sampling is deterministic, so all ranks get the same groups without communicating.
    """
    groups = [sampler.sample(read_row(*row.samples[0]), row.seed, row.epoch) for row in step_rows]
    text_starts = [0, *accumulate(group.num_texts for group in groups)]
    local_ids = set(map(id, local_rows))
    local_indices = [n for n, row in enumerate(step_rows) if id(row) in local_ids]
    texts = [text for n in local_indices for text in sampler.load_texts(groups[n], step_rows[n].source)]

    passage_keys = [group.passage_keys for group in groups]
    max_size = max(map(len, passage_keys), default=0)
    passage_starts = [0, *accumulate(map(len, passage_keys))]
    passages = [text_starts[n] + 1 + k for n, keys in enumerate(passage_keys) for k in range(len(keys))]
    members = [
        [*range(passage_starts[n], passage_starts[n + 1]), *[-1] * (max_size - len(keys))]
        for n, keys in enumerate(passage_keys)
    ]
    teacher = [group.teacher_scores + [math.nan] * (max_size - len(group.passage_keys)) for group in groups]

    answer_keys = [[text_key(answer) for answer in group.row.answers] for group in groups]
    answer_starts = [0, *accumulate(map(len, answer_keys))]
    answers = [
        text_starts[n + 1] - len(keys) + k for n, keys in enumerate(answer_keys) for k in range(len(keys))
    ]
    # A query's answer must not be a negative for another row that has the same query.
    known_answers: dict[str, set[int]] = {}
    for group, keys in zip(groups, answer_keys, strict=True):
        known_answers.setdefault(group.row.query, set()).update(keys[:1])

    return {
        "texts": texts,
        "offset": text_starts[local_indices[0]] if local_indices else 0,
        "total": text_starts[-1],
        "queries": torch.tensor(text_starts[:-1]),
        "passages": torch.tensor(passages),
        "groups": torch.tensor(members),
        "allowed": _build_mask(groups, passage_keys, [group.known_positives for group in groups]),
        "teacher": torch.tensor(teacher),
        "answers": torch.tensor(answers, dtype=torch.long),
        "own_answer": torch.tensor([answer_starts[n] if keys else -1 for n, keys in enumerate(answer_keys)]),
        "allowed_answers": _build_mask(
            groups, answer_keys, [known_answers[group.row.query] for group in groups]
        ),
        "denominator": max(len(groups), 1),
        "source": [row.source for row in step_rows],
    }


def _build_mask(
    groups: list[SampledGroup], candidate_keys: list[list[int]], known_positives: list[set[int]]
) -> torch.Tensor:
    """Return the candidates that each query is scored against, as a bool mask `[queries, candidates]`.

    `candidate_keys` lists each group's passages or answers, with its target first. A query gets all the
    step's candidates, or only its group's if it has no in-batch negatives. Its known positives would be
    false negatives, so all but the target are masked.
    """
    columns_by_key: dict[int, list[int]] = {}
    for column, key in enumerate(key for keys in candidate_keys for key in keys):
        columns_by_key.setdefault(key, []).append(column)
    allowed = torch.zeros(len(groups), sum(map(len, candidate_keys)), dtype=torch.bool)
    start = 0
    for query, (group, keys) in enumerate(zip(groups, candidate_keys, strict=True)):
        allowed[query, slice(None) if group.row.in_batch else slice(start, start + len(keys))] = True
        false_negatives = known_positives[query] & columns_by_key.keys()
        allowed[query, [column for key in false_negatives for column in columns_by_key[key]]] = False
        if keys:
            allowed[query, start] = True
        start += len(keys)
    return allowed
