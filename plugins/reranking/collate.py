"""The reranking batch, and the collator that builds it."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.plans.batch import BatchKeys
from headrace.plans.plan import Row
from headrace.plugins.retrieval.rows import read_row
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.plugins.retrieval.tokenizer import TokenizedText


class PassageList(NamedTuple):
    """A query, and the passages to rank for it. Each text has its own special tokens."""

    query: TokenizedText
    passages: list[TokenizedText]
    """The positive, and then the negatives."""
    teacher: list[float]
    """The teacher's score for each passage, or NaN."""


class RerankingBatch(BatchKeys):
    """One step of a reranker, on one rank."""

    lists: list[PassageList]
    """This rank's queries."""
    denominator: int
    """The number of queries on all ranks, and at least 1. The loss is divided by it."""
    source: list[int]
    """For each of `lists`, the index of its source in the manifest."""


def collate(local_rows: Sequence[Row], step_rows: Sequence[Row], *, sampler: GroupSampler) -> RerankingBatch:
    """Sample a positive and negatives for each of this rank's rows."""
    rows, lists = [row for row in local_rows if row.samples], []
    for row in rows:
        group = sampler.sample(read_row(*row.samples[0]), row.seed, row.epoch)
        query, *passages = sampler.load_texts(group, row.source)
        # A short list of negatives is repeated, which would only cost passes here.
        firsts = [n for n, key in enumerate(group.passage_keys) if key not in group.passage_keys[:n]]
        lists.append(
            PassageList(query, [passages[n] for n in firsts], [group.teacher_scores[n] for n in firsts])
        )
    return {
        "lists": lists,
        "denominator": max(sum(bool(row.samples) for row in step_rows), 1),
        "source": [row.source for row in rows],
    }
