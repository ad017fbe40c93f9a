"""Evaluates an embedder or a reranker on held-out queries, with BM25 beside it."""

import json
import logging
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from headrace.parallel.pool import Pool
from headrace.plugin.learner import Learner, Scoring, Setup
from headrace.plugins.retrieval.benchmark import Benchmark, Hits, load_benchmark
from headrace.plugins.retrieval.bm25 import rank_bm25
from headrace.plugins.retrieval.measures import TOP_K, Run, build_run, format_run, measure_run
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import read_rows
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.plugins.retrieval.settings import MEASURES
from headrace.scores import QUERIES_FILE
from headrace.store.paths import write_file

log = logging.getLogger(__name__)

BatchT = TypeVar("BatchT")

_QUERIES_FORMAT = 1
_MAX_BM25_PASSAGES = 2_000_000  # its index is built in memory
_ENOUGH_QUERIES = 50
_FEW_DOCUMENTS = 20
_PAIRED_DEVIATION = 0.25
"""About the standard deviation of a query's change in nDCG@10 from one model to the next."""

_Line = dict[str, Any]
"""One query's line in queries.jsonl. docs/reference/training.md lists the keys."""


class Found(NamedTuple):
    """What a model finds for each query of a benchmark."""

    hits: list[Hits]
    variants: Mapping[str, list[Hits]] = {}
    """By name, the hits of the model in another form, such as with shorter vectors."""
    baselines: Mapping[str, list[Hits]] = {}
    """By name, the hits of something else to compare with, such as a reranker's first stage."""


class SearchLearner(Learner[BatchT]):
    """The learner of a model that ranks passages. A subclass implements `search`."""

    _setup: Setup

    @abstractmethod
    def search(self, benchmark: Benchmark, top_k: int, weights: str | None) -> Found:
        """Rank the pool for each query. With the digest of the `weights`, the model's outputs are cached."""

    def evaluate(self, scoring: Scoring) -> dict[str, Any]:
        """Search for each source's held-out queries, and return the metrics of all and of each source.

        Each query's measures are added to `scoring.units`, and written to queries.jsonl in `scoring.folder`.
        The folder also gets a TREC run file for each source: run-1.trec for the job's first, and so on.
        """
        store, manifest = self._setup.store, self._setup.manifest
        sampler = GroupSampler(store, manifest.recipes[manifest.kind], manifest.sources)
        train_queries, train_positives = self._read_trained(sampler)
        benchmarks, lines = [], []
        for index, source in enumerate(manifest.sources):
            if not source.held_out:
                continue
            benchmark = load_benchmark(store, source, sampler, index)
            run, source_lines = self._measure(benchmark, scoring)
            for line in source_lines:
                positives = benchmark.positive_keys[line["query"]]
                line["query_in_train"] = bool(positives) and line["text"] in train_queries
                line["positive_in_train"] = not positives.isdisjoint(train_positives)
            write_file(scoring.folder / f"run-{index + 1}.trec", format_run(run))
            benchmarks.append(benchmark)
            lines += source_lines
        if lines:
            text = "".join(json.dumps({"format": _QUERIES_FORMAT, **line}) + "\n" for line in lines)
            write_file(scoring.folder / QUERIES_FILE, text.encode())
        sources = {
            each.source.name: _summarize(
                [line for line in lines if line["source"] == each.source.name], [each]
            )
            for each in benchmarks
        }
        return {**_summarize(lines, benchmarks), "sources": sources}

    def _read_trained(self, sampler: GroupSampler) -> tuple[set[str], set[int]]:
        """Return the training queries, and the keys of their positives or of what those were made from."""
        queries, positives = set(), set()
        for source, passages in zip(self._setup.manifest.sources, sampler.passages, strict=True):
            for row in read_rows(self._setup.store, source.train):
                queries.add(row.query)
                positives.update(row.positives)
                if row.query_id and not row.judged:
                    positives.update(passages.positives_of(text_key(row.query)).tolist())
        return queries, positives

    def _measure(self, benchmark: Benchmark, scoring: Scoring) -> tuple[Run, list[_Line]]:
        manifest, pool = self._setup.manifest, benchmark.pool
        ignores_ids = manifest.recipes[manifest.kind]["ignore_identical_ids"]
        # One more than is kept, in case one has the query's id. A document may have many of the passages.
        top_k = TOP_K + 1 if pool.places is None else 4 * TOP_K
        found = self.search(benchmark, top_k, scoring.weights)
        baselines = dict(found.baselines)
        if scoring.weights and len(pool.ids) > _MAX_BM25_PASSAGES:
            log.warning(
                "%s has over %d passages, so BM25 is not scored.", benchmark.source.name, _MAX_BM25_PASSAGES
            )
        elif scoring.weights:
            baselines = {"bm25": self._search_bm25(benchmark, top_k)} | baselines

        def measure(hits: list[Hits]) -> Any:
            return measure_run(benchmark, build_run(benchmark, hits, ignore_identical_ids=ignores_ids))

        run = build_run(benchmark, found.hits, ignore_identical_ids=ignores_ids)
        variants = {name: measure(hits) for name, hits in found.variants.items()}
        others = {name: measure(hits) for name, hits in baselines.items()}
        lines = []
        for query, measures in measure_run(benchmark, run).items():
            scores: _Line = {
                **measures,
                **{f"ndcg@10/{name}": each[query]["ndcg@10"] for name, each in variants.items()},
            }
            for name, score in scores.items():
                scoring.units.add(name, benchmark.record_ids[query], score)
            lines.append(
                {
                    "source": benchmark.source.name,
                    "query": query,
                    "text": benchmark.queries[query].content,
                    "relevant": [
                        name for name, grade in benchmark.qrels[query].items() if grade >= benchmark.min_grade
                    ],
                    "first": next(iter(run[query]), None),
                    **scores,
                    "baselines": {name: each[query] for name, each in others.items()},
                }
            )
        return run, lines

    def _search_bm25(self, benchmark: Benchmark, top_k: int) -> list[Hits]:
        queries = [query.content for query in benchmark.queries.values()]
        passages = [text.content for block in benchmark.pool.iter_blocks(TOP_K) for text in block]
        rankings = rank_bm25(
            self._setup.store, Pool(1), queries, passages, [[]] * len(queries), top_k, stems=True
        )
        return [(ranking.scores, ranking.indices) for ranking in rankings]


def _summarize(lines: list[_Line], benchmarks: Sequence[Benchmark]) -> dict[str, Any]:
    """Return the metrics of some queries. A mean over none is None."""
    is_seen = [line["positive_in_train"] for line in lines]
    passages = sum(len(each.pool.ids) for each in benchmarks)
    variants = [name for line in lines[:1] for name in line if "/" in name]
    baselines = [name for line in lines[:1] for name in line["baselines"]]
    documents = max((len(set(each.pool.ids)) for each in benchmarks), default=0)
    metrics = {
        **_average(lines, is_seen, [*MEASURES, *variants]),
        "queries": len(lines),
        "queries_in_train": sum(line["query_in_train"] for line in lines),
        "queries_seen": sum(is_seen),
        "documents": documents,
        "truncated_passages": sum(each.pool.num_truncated for each in benchmarks) / passages
        if passages
        else None,
        "baselines": {
            name: _average([line["baselines"][name] for line in lines], is_seen, MEASURES)
            for name in baselines
            if all(name in line["baselines"] for line in lines)
        },
    }
    caveats = _list_caveats(len(lines), documents, any(each.is_made_up for each in benchmarks))
    return metrics | ({"caveat": " ".join(caveats)} if caveats else {})


def _average(rows: list[_Line], is_seen: list[bool], names: Sequence[str]) -> dict[str, float | None]:
    def mean(name: str, *sides: bool) -> float | None:
        values = [row[name] for row, side in zip(rows, is_seen, strict=True) if side in sides]
        return fmean(values) if values else None

    means = {name: mean(name, True, False) for name in names}
    return means | {"ndcg@10_seen": mean("ndcg@10", True), "ndcg@10_unseen": mean("ndcg@10", False)}


def _list_caveats(queries: int, documents: int, is_made_up: bool) -> list[str]:
    """Return sentences on how little the scores can show."""
    caveats = []
    if 0 < queries < _ENOUGH_QUERIES:
        chance = 2 * _PAIRED_DEVIATION / math.sqrt(queries)
        caveats.append(
            f"Only {queries} {'query is' if queries == 1 else 'queries are'} scored. One query can move a "
            f"score by {1 / queries:.2f}, and a difference in nDCG@10 of less than about {chance:.2f} may "
            "well be chance."
        )
    if 0 < documents <= _FEW_DOCUMENTS:
        caveats.append(
            f"The search is among only {documents} document{'s' * (documents > 1)}, so any model scores high."
        )
    if is_made_up:
        caveats.append(
            "The queries were made from held-out documents, so they are easier than real ones and favour "
            "BM25. Add real questions as a source with `role: eval`."
        )
    return caveats
