"""BM25 search. `bm25s` builds the inverted index once, and pool workers search the stored copy."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.parallel.pool import Pool
from headrace.shards.shard import Shard, from_numpy, put_table
from headrace.store import Store

_MAX_QUERIES_PER_CALL = 512

_Query = tuple[list[tuple[int, int]], list[int]]
"""The (start, end) of each query term's posting list, and the indices of the query's positives."""


class Ranking(NamedTuple):
    """The result of one query's search, by BM25 or by a dense model."""

    indices: NDArray[Any]
    """The indices of the best passages, best first."""
    scores: NDArray[Any]
    """The scores of those passages."""
    positive_scores: NDArray[Any]
    """The scores of the query's positives, wherever they rank."""


def rank_bm25(
    store: Store,
    pool: Pool,
    queries: list[str],
    passages: list[str],
    positives: list[list[int]],
    top_k: int,
    *,
    stems: bool,
) -> Iterator[Ranking]:
    """Yield each query's `top_k` passages. `positives` has each query's positives, as passage indices.

    English stop words are left out. With `stems`, so are English endings, as in Lucene's usual analyser.
    """
    import bm25s
    from Stemmer import Stemmer

    tokenize = partial(bm25s.tokenize, stemmer=Stemmer("english") if stems else None, show_progress=False)
    tokens = tokenize(passages)
    if not (queries and any(tokens.ids)):
        yield from (Ranking(np.empty(0, int), np.empty(0), np.zeros(len(each))) for each in positives)
        return
    index = bm25s.BM25()
    index.index(tokens, show_progress=False)
    # The index is a sparse matrix with a column for each term: passage indices, and their BM25 weights.
    postings_digest = put_table(
        store, pa.table({name: from_numpy(index.scores[name]) for name in ("indices", "data")})
    )
    offsets = index.scores["indptr"].tolist()
    spans = [
        [(offsets[term], offsets[term + 1]) for term in index.get_tokens_ids(terms)]
        for terms in tokenize(queries, return_ids=False)
    ]
    encoded: list[_Query] = list(zip(spans, positives, strict=True))
    calls = [
        (store, postings_digest, len(passages), encoded[start : start + _MAX_QUERIES_PER_CALL], top_k)
        for start in range(0, len(encoded), _MAX_QUERIES_PER_CALL)
    ]
    for rankings in pool.map(_rank, calls, "bm25"):
        yield from rankings


def _rank(
    store: Store, postings_digest: str, num_passages: int, queries: list[_Query], top_k: int
) -> list[Ranking]:
    """Rank the passages for a chunk of queries, in a pool worker."""
    postings = Shard(store, postings_digest)
    passages = postings.column("indices")
    weights = postings.column("data")
    rankings = []
    for spans, positives in queries:
        scores = np.zeros(num_passages, weights.dtype)
        for start, end in spans:
            scores[passages[start:end]] += weights[start:end]
        threshold = np.partition(scores, -top_k)[-top_k] if top_k < num_passages else 0
        # A passage with none of the query's terms is not ranked. Ties go by index, so all machines agree.
        candidates = np.flatnonzero((scores >= threshold) & (scores > 0))
        best = candidates[np.argsort(-scores[candidates], kind="stable")][:top_k]
        rankings.append(Ranking(best, scores[best], scores[positives]))
    return rankings
