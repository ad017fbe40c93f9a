"""TREC runs, and their measures by `pytrec_eval`."""

from collections.abc import Iterable
from typing import Any, TypedDict

import pytrec_eval

from headrace.plugins.retrieval.benchmark import Benchmark, Hits

TOP_K = 1000

Run = dict[str, dict[str, float]]
"""For each query id, the score of each retrieved document id, best first."""

# These keys are not identifiers, so they need the functional syntax.
QueryMeasures = TypedDict(
    "QueryMeasures", {"ndcg@10": float, "map": float, "mrr@10": float, "recall@100": float}
)


def build_run(benchmark: Benchmark, hits: Iterable[Hits], *, ignore_identical_ids: bool) -> Run:
    """Return each query's `TOP_K` documents in `trec_eval`'s order: by score, then by id, both falling.

    A document scores as its best passage does.
    """
    run = {}
    for query_id, (scores, indices) in zip(benchmark.queries, hits, strict=True):
        ids = (benchmark.pool.ids[n] for n in indices.tolist())
        best: dict[str, float] = {}
        for score, document_id in sorted(zip(scores.tolist(), ids, strict=True), reverse=True):
            if len(best) < TOP_K and not (ignore_identical_ids and document_id == query_id):
                best.setdefault(document_id, score)
        run[query_id] = best
    return run


def measure_run(benchmark: Benchmark, run: Run) -> dict[str, QueryMeasures]:
    """Return the measures of each query in the run. One that `pytrec_eval` does not report is 0."""

    def evaluate(measures: set[str], top_k: int) -> Any:
        evaluator = pytrec_eval.RelevanceEvaluator(
            benchmark.qrels, measures, relevance_level=benchmark.min_grade
        )
        return evaluator.evaluate({query: dict(list(hits.items())[:top_k]) for query, hits in run.items()})

    on_full_run = evaluate({"ndcg_cut.10", "map", "recall.100"}, TOP_K)
    on_top_10 = evaluate({"recip_rank"}, 10)  # `recip_rank` has no cutoff, so the run is cut for MRR@10
    by_query: dict[str, QueryMeasures] = {}
    for query_id in run:
        values = on_full_run.get(query_id, {}) | on_top_10.get(query_id, {})
        by_query[query_id] = {
            "ndcg@10": values.get("ndcg_cut_10", 0.0),
            "map": values.get("map", 0.0),
            "mrr@10": values.get("recip_rank", 0.0),
            "recall@100": values.get("recall_100", 0.0),
        }
    return by_query


def format_run(run: Run) -> bytes:
    """Return a TREC run file. Spaces separate its columns, so a space in an id is written as %20."""
    lines = (
        f"{query_id.replace(' ', '%20')} Q0 {document_id.replace(' ', '%20')} {rank} {score!r} headrace\n"
        for query_id, hits in run.items()
        for rank, (document_id, score) in enumerate(hits.items(), 1)
    )
    return "".join(lines).encode()
