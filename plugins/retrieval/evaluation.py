"""Evaluates an embedder on held-out queries: an exact search, measured by `pytrec_eval`."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypedDict

import numpy as np
import pytrec_eval
import torch
from numpy.typing import NDArray

from headrace.manifest import Manifest
from headrace.plugin.learner import Scoring
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import read_record_ids, read_rows
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.plugins.retrieval.search import MAX_DOCUMENTS_PER_BLOCK, search
from headrace.plugins.retrieval.settings import MEASURES, Measure
from headrace.plugins.retrieval.tokenizer import TokenizedText
from headrace.shards import Shard
from headrace.store import Store
from headrace.store.paths import write_file

_QUERIES_FORMAT = 1
_TOP_K = 1000

Embed = Callable[[Sequence[TokenizedText]], torch.Tensor]
"""Returns the embeddings `[texts, dim]` whose dot products are the scores."""

_Run = dict[str, dict[str, float]]
"""A TREC run: for each query id, the score of each retrieved document id, best first."""

# These keys are not identifiers, so they need the functional syntax.
_QueryMeasures = TypedDict(
    "_QueryMeasures", {"ndcg@10": float, "map": float, "mrr@10": float, "recall@100": float}
)
_MeanMeasures = TypedDict(
    "_MeanMeasures",
    {
        "ndcg@10": float | None,
        "map": float | None,
        "mrr@10": float | None,
        "recall@100": float | None,
        "ndcg@10_seen": float | None,
        "ndcg@10_unseen": float | None,
    },
)


class SourceMetrics(_MeanMeasures):
    """The metrics of a set of held-out queries. A mean over no queries is None.

    `ndcg@10`, `map`, `mrr@10` and `recall@100` are means over all of them. `ndcg@10_seen` is the mean over
    those that `queries_seen` counts, and `ndcg@10_unseen` over the others.
    """

    queries: int
    """The number of queries."""
    queries_in_train: int
    """How many have the same text as a training query."""
    queries_seen: int
    """How many have a relevant document that was a training positive."""
    truncated_passages: float | None
    """The fraction of the searched passages that `seq_len` truncated."""


class RetrievalMetrics(SourceMetrics):
    """The result of an evaluation: the metrics of the held-out queries of all sources together."""

    sources: dict[str, SourceMetrics]
    """The metrics of each source that has held-out queries, by name."""


class _QueryResult(_QueryMeasures):
    """One query's line in queries.jsonl."""

    source: str
    query: str
    """The query's id."""
    query_in_train: bool
    positive_in_train: bool


@dataclass
class _Benchmark:
    """One source's held-out queries, their judgments, and the documents to search."""

    queries: dict[str, TokenizedText] = field(default_factory=dict)
    """The queries, by id."""
    qrels: dict[str, dict[str, int]] = field(default_factory=dict)
    """The relevance grades, by query id and document id."""
    positive_keys: dict[str, set[int]] = field(default_factory=dict)
    """By query id, the text keys of its positives, which show whether training saw them."""
    record_ids: dict[str, str] = field(default_factory=dict)
    """By query id, the first record that has the query."""
    document_ids: list[str] = field(default_factory=list)
    load_blocks: Callable[[], Iterator[list[TokenizedText]]] = lambda: iter(())
    """Yields the documents in the order of `document_ids`, a block at a time."""
    num_truncated: int = 0
    min_grade: int = 1


def evaluate_retrieval(store: Store, manifest: Manifest, embed: Embed, scoring: Scoring) -> RetrievalMetrics:
    """Search each source's documents for its held-out queries, and return the metrics.

    Each query's measures are added to `scoring.units`, and written to queries.jsonl in `scoring.folder`. The
    folder also gets a TREC run file for each source: run-1.trec for the job's first, and so on.
    """
    recipe = manifest.recipes[manifest.kind]
    sampler = GroupSampler(store, recipe, manifest.sources)
    train_queries = set()
    train_positives = set()
    for row in read_rows(store, manifest.groups("train")):
        train_queries.add(row.query)
        train_positives.update(row.positives)

    sources: dict[str, SourceMetrics] = {}
    all_results: list[_QueryResult] = []
    num_truncated = num_documents = 0
    for index, source in enumerate(manifest.sources):
        if not source.held_out:
            continue
        benchmark = _load_benchmark(store, manifest, sampler, index)
        run = _retrieve(benchmark, embed, ignore_identical_ids=recipe["ignore_identical_ids"])
        results: list[_QueryResult] = []
        for query_id, measures in _measure(benchmark, run).items():
            for measure in MEASURES:
                scoring.units.add(measure, benchmark.record_ids[query_id], measures[measure])
            positives = benchmark.positive_keys[query_id]
            results.append(
                {
                    "source": source.name,
                    "query": query_id,
                    "query_in_train": bool(positives)
                    and benchmark.queries[query_id].content in train_queries,
                    "positive_in_train": not positives.isdisjoint(train_positives),
                    **measures,
                }
            )
        write_file(scoring.folder / f"run-{index + 1}.trec", _format_run(run))
        sources[source.name] = _summarize(results, benchmark.num_truncated, len(benchmark.document_ids))
        all_results += results
        num_truncated += benchmark.num_truncated
        num_documents += len(benchmark.document_ids)
    if all_results:
        lines = (json.dumps({"format": _QUERIES_FORMAT, **result}) + "\n" for result in all_results)
        write_file(scoring.folder / "queries.jsonl", "".join(lines).encode())
    return {**_summarize(all_results, num_truncated, num_documents), "sources": sources}


def _load_benchmark(store: Store, manifest: Manifest, sampler: GroupSampler, index: int) -> _Benchmark:
    """Build the benchmark of the source at `index` from its held-out rows.

    A collection has its ids and qrels, and its whole corpus is searched. For other data the documents are
    the passages of the held-out groups, ids are made from hashes, and each positive has grade 1. A document
    to crop gives one query span and one relevant span, which are the same in every evaluation.
    """
    source = manifest.sources[index]
    passages = sampler.passages[index]
    benchmark = _Benchmark()
    rows = list(read_rows(store, source.held_out))
    documents: dict[str, TokenizedText] = {}
    framed_keys: set[int] = set()
    for row, record_id in zip(rows, read_record_ids(store, source.held_out), strict=True):
        if row.crop:
            group = sampler.sample(row, "held out")
            document_id = f"{group.passage_keys[0]:016x}"
            query_id = f"q{document_id}"
            benchmark.queries[query_id], documents[document_id] = sampler.load_texts(group, index)
            benchmark.qrels[query_id] = {document_id: 1}
            benchmark.positive_keys[query_id] = set()
            benchmark.record_ids.setdefault(query_id, record_id)
            continue
        query_id = row.query_id or f"q{text_key(row.query_frame.before + row.query):016x}"
        benchmark.queries[query_id] = TokenizedText(
            np.array(row.input_ids[0]), row.query_frame.before, row.query
        )
        benchmark.record_ids.setdefault(query_id, record_id)
        benchmark.positive_keys.setdefault(query_id, set()).update(row.positives)
        if row.query_id:
            benchmark.qrels[query_id] = {
                document_id: max(grade, 0) for document_id, grade in zip(row.judged, row.grades, strict=True)
            }
            benchmark.min_grade = row.min_grade
        else:
            keys = row.positives + row.negatives
            texts = passages.get(keys, row.passage_frame)
            documents |= zip((f"{key:016x}" for key in keys), texts, strict=True)
            framed_keys.update(key ^ row.passage_frame.key for key in keys)
            benchmark.qrels.setdefault(query_id, {}).update({f"{key:016x}": 1 for key in row.positives})

    size = MAX_DOCUMENTS_PER_BLOCK
    if "corpus" in source.tables:
        frame = rows[0].passage_frame
        shards = [Shard(store, digest) for digest in source.tables["corpus"]]
        corpus_keys: NDArray[np.uint64] = np.concatenate([shard.column("key") for shard in shards])
        benchmark.document_ids = [name for shard in shards for name in shard.table["id"].to_pylist()]
        benchmark.load_blocks = lambda: (
            passages.get(corpus_keys[n : n + size], frame) for n in range(0, len(corpus_keys), size)
        )
        benchmark.num_truncated = passages.sum_column("truncated", corpus_keys ^ np.uint64(frame.key))
    else:
        all_texts = list(documents.values())
        benchmark.document_ids = list(documents)
        benchmark.load_blocks = lambda: (all_texts[n : n + size] for n in range(0, len(all_texts), size))
        benchmark.num_truncated = passages.sum_column("truncated", np.array(sorted(framed_keys), np.uint64))
    return benchmark


def _retrieve(benchmark: _Benchmark, embed: Embed, *, ignore_identical_ids: bool) -> _Run:
    """Return each query's `_TOP_K` documents in `trec_eval`'s order: by score, then by id, both falling."""
    queries = embed(list(benchmark.queries.values()))
    # One more than is kept, in case one is removed for having the query's id.
    all_scores, all_indices = search(queries, map(embed, benchmark.load_blocks()), _TOP_K + 1)
    run = {}
    for query_id, scores, indices in zip(benchmark.queries, all_scores, all_indices, strict=True):
        document_ids = (benchmark.document_ids[n] for n in indices.tolist())
        hits = sorted(zip(scores.tolist(), document_ids, strict=True), reverse=True)
        if ignore_identical_ids:
            hits = [(score, document_id) for score, document_id in hits if document_id != query_id]
        run[query_id] = {document_id: score for score, document_id in hits[:_TOP_K]}
    return run


def _measure(benchmark: _Benchmark, run: _Run) -> dict[str, _QueryMeasures]:
    """Return the measures of each query in the run. One that `pytrec_eval` does not report is 0."""

    def evaluate(measures: set[str], top_k: int) -> Any:
        evaluator = pytrec_eval.RelevanceEvaluator(
            benchmark.qrels, measures, relevance_level=benchmark.min_grade
        )
        return evaluator.evaluate({query: dict(list(hits.items())[:top_k]) for query, hits in run.items()})

    on_full_run = evaluate({"ndcg_cut.10", "map", "recall.100"}, _TOP_K)
    on_top_10 = evaluate({"recip_rank"}, 10)  # `recip_rank` has no cutoff, so the run is cut for MRR@10
    by_query: dict[str, _QueryMeasures] = {}
    for query_id in run:
        values = on_full_run.get(query_id, {}) | on_top_10.get(query_id, {})
        by_query[query_id] = {
            "ndcg@10": values.get("ndcg_cut_10", 0.0),
            "map": values.get("map", 0.0),
            "mrr@10": values.get("recip_rank", 0.0),
            "recall@100": values.get("recall_100", 0.0),
        }
    return by_query


def _summarize(results: list[_QueryResult], num_truncated: int, num_documents: int) -> SourceMetrics:
    def mean(subset: list[_QueryResult], measure: Measure) -> float | None:
        return fmean(result[measure] for result in subset) if subset else None

    seen = [result for result in results if result["positive_in_train"]]
    unseen = [result for result in results if not result["positive_in_train"]]
    return {
        "ndcg@10": mean(results, "ndcg@10"),
        "map": mean(results, "map"),
        "mrr@10": mean(results, "mrr@10"),
        "recall@100": mean(results, "recall@100"),
        "queries": len(results),
        "queries_in_train": sum(result["query_in_train"] for result in results),
        "queries_seen": len(seen),
        "ndcg@10_seen": mean(seen, "ndcg@10"),
        "ndcg@10_unseen": mean(unseen, "ndcg@10"),
        "truncated_passages": num_truncated / num_documents if num_documents else None,
    }


def _format_run(run: _Run) -> bytes:
    """Return a TREC run file. Spaces separate its columns, so a space in an id is written as %20."""
    lines = (
        f"{query_id.replace(' ', '%20')} Q0 {document_id.replace(' ', '%20')} {rank} {score!r} headrace\n"
        for query_id, hits in run.items()
        for rank, (document_id, score) in enumerate(hits.items(), 1)
    )
    return "".join(lines).encode()
