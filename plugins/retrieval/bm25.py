"""Ranks passages by BM25. The index is built once and stored, and the pool searches it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.parallel.pool import Pool
from headrace.shards.shard import Shard, from_numpy, put_table
from headrace.store import Store

Ranking = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
"""A query's best candidates in order, their scores, and the scores of its positives."""

_QUERIES_AT_ONCE = 512


def by_bm25(
    store: Store, pool: Pool, queries: list[str], texts: list[str], positives: list[list[int]], depth: int
) -> Iterator[Ranking]:
    import bm25s

    index = bm25s.BM25()
    index.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    postings = put_table(
        store, pa.table({name: from_numpy(index.scores[name]) for name in ("indices", "data")})
    )
    bounds = index.scores["indptr"].tolist()
    spans = [
        [(bounds[word], bounds[word + 1]) for word in index.get_tokens_ids(words)]
        for words in bm25s.tokenize(queries, return_ids=False, show_progress=False)
    ]
    asked = list(zip(spans, positives, strict=True))
    calls = [
        (store, postings, len(texts), asked[start : start + _QUERIES_AT_ONCE], depth)
        for start in range(0, len(asked), _QUERIES_AT_ONCE)
    ]
    for rankings in pool.map(_rank, calls, "mine"):
        yield from rankings


def _rank(
    store: Store,
    postings: str,
    count: int,
    queries: list[tuple[list[tuple[int, int]], list[int]]],
    depth: int,
) -> list[Ranking]:
    """A query is the spans of its words' postings, and the places of its positives."""
    table, rankings = Shard(store, postings), []
    passages, weights = table.column("indices"), table.column("data")
    for spans, known in queries:
        scores = np.zeros(count, weights.dtype)
        for start, end in spans:
            scores[passages[start:end]] += weights[start:end]
        floor = np.partition(scores, -depth)[-depth] if depth < count else 0
        # A passage that shares no word has no rank. Ties go by place, so every machine agrees.
        near = np.flatnonzero((scores >= floor) & (scores > 0))
        ranked = near[np.argsort(-scores[near], kind="stable")][:depth]
        rankings.append((ranked, scores[ranked], scores[known]))
    return rankings
