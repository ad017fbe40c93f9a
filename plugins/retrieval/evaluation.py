"""Scores an embedder on a source's held-out queries."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import pytrec_eval
import torch
from numpy.typing import NDArray

from headrace.manifest import Manifest
from headrace.plugin.learner import Scoring
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import read_rows
from headrace.plugins.retrieval.sampling import Drawer
from headrace.plugins.retrieval.search import BLOCK, search
from headrace.plugins.retrieval.settings import MEASURES
from headrace.plugins.retrieval.tokenizer import Text
from headrace.scores import Metrics
from headrace.shards import Shard
from headrace.store import Store
from headrace.store.paths import write_file

FORMAT = 1
_DEPTH = 1000

Scores = dict[str, Any]
Embed = Callable[[Sequence[Text]], torch.Tensor]


@dataclass
class _Task:
    """Queries, documents and judgments, by id."""

    queries: dict[str, Text] = field(default_factory=dict)
    judgments: dict[str, dict[str, int]] = field(default_factory=dict)
    relevant: dict[str, set[int]] = field(default_factory=dict)
    documents: list[str] = field(default_factory=list)
    blocks: Callable[[], Iterator[list[Text]]] = lambda: iter(())
    truncated: int = 0
    min_grade: int = 1


def evaluate(store: Store, manifest: Manifest, embed: Embed, scoring: Scoring) -> Metrics:
    recipe = manifest.recipes[manifest.kind]
    drawer = Drawer(store, recipe, manifest.sources)
    trained_queries, trained_passages = set(), set()
    for row in read_rows(store, manifest.groups("train")):
        trained_queries.add(row.query)
        trained_passages.update(row.positives)

    sources, everything = {}, []
    cut = documents = 0
    for number, source in enumerate(manifest.sources):
        if source.held_out:
            task = _task(store, manifest, drawer, number)
            run = _run(task, embed, ignore_identical_ids=recipe["ignore_identical_ids"])
            scores = [
                {
                    "source": source.name,
                    "query": name,
                    "query_in_train": bool(task.relevant[name])
                    and task.queries[name].content in trained_queries,
                    "positive_in_train": not task.relevant[name].isdisjoint(trained_passages),
                    **measured,
                }
                for name, measured in _measure(task, run).items()
            ]
            write_file(scoring.folder / f"run-{number + 1}.trec", _trec(run))
            sources[source.name] = _summary(scores, task.truncated, len(task.documents))
            everything += scores
            cut, documents = cut + task.truncated, documents + len(task.documents)
    for each in everything:
        for measure in MEASURES:
            scoring.units.add(measure, f"{each['source']} {each['query']}", each[measure])
    if everything:
        lines = (json.dumps({"format": FORMAT, **each}) + "\n" for each in everything)
        write_file(scoring.folder / "queries.jsonl", "".join(lines).encode())
    return {**_summary(everything, cut, documents), "sources": sources}


def _task(store: Store, manifest: Manifest, drawer: Drawer, number: int) -> _Task:
    """A collection is searched whole. Elsewhere the documents are the passages of the held-out groups."""
    source, passages, task = manifest.sources[number], drawer.passages[number], _Task()
    rows = list(read_rows(store, source.held_out))
    own: dict[str, Text] = {}
    framed: set[int] = set()
    for row in rows:
        if row.crop:
            drawn = drawer.draw(row, "held out")
            name = f"{drawn.keys[0]:016x}"
            task.queries[f"q{name}"], own[name] = drawer.texts(drawn, number)
            task.judgments[f"q{name}"], task.relevant[f"q{name}"] = {name: 1}, set()
            continue
        name = row.query_id or f"q{text_key(row.query_frame.before + row.query):016x}"
        task.queries[name] = Text(np.array(row.input_ids[0]), row.query_frame.before, row.query)
        task.relevant.setdefault(name, set()).update(row.positives)
        if row.query_id:
            task.judgments[name] = {
                doc: max(grade, 0) for doc, grade in zip(row.judged, row.grades, strict=True)
            }
            task.min_grade = row.min_grade
        else:
            keys = row.positives + row.negatives
            own |= zip((f"{key:016x}" for key in keys), passages.get(keys, row.passage_frame), strict=True)
            framed.update(key ^ row.passage_frame.key for key in keys)
            task.judgments.setdefault(name, {}).update({f"{key:016x}": 1 for key in row.positives})

    if "corpus" in source.tables:
        frame, shards = rows[0].passage_frame, [Shard(store, name) for name in source.tables["corpus"]]
        corpus: NDArray[np.uint64] = np.concatenate([shard.column("key") for shard in shards])
        task.documents = [name for shard in shards for name in shard.table["id"].to_pylist()]
        task.blocks = lambda: (
            passages.get(corpus[n : n + BLOCK], frame) for n in range(0, len(corpus), BLOCK)
        )
        task.truncated = passages.total("truncated", corpus ^ np.uint64(frame.key))
    else:
        texts = list(own.values())
        task.documents = list(own)
        task.blocks = lambda: (texts[n : n + BLOCK] for n in range(0, len(texts), BLOCK))
        task.truncated = passages.total("truncated", np.array(sorted(framed), np.uint64))
    return task


def _run(task: _Task, embed: Embed, *, ignore_identical_ids: bool) -> dict[str, dict[str, float]]:
    """For each query, its best documents, in the order in which `trec_eval` ranks them."""
    scores, numbers = search(embed(list(task.queries.values())), map(embed, task.blocks()), _DEPTH + 1)
    run = {}
    for name, its_scores, its_numbers in zip(task.queries, scores, numbers, strict=True):
        found = zip(its_scores.tolist(), (task.documents[n] for n in its_numbers.tolist()), strict=True)
        ranked = [
            pair for pair in sorted(found, reverse=True) if not (ignore_identical_ids and pair[1] == name)
        ]
        run[name] = {document: score for score, document in ranked[:_DEPTH]}
    return run


def _measure(task: _Task, run: dict[str, dict[str, float]]) -> dict[str, Scores]:
    def measured(measures: set[str], depth: int) -> Any:
        evaluator = pytrec_eval.RelevanceEvaluator(task.judgments, measures, relevance_level=task.min_grade)
        return evaluator.evaluate({name: dict(list(found.items())[:depth]) for name, found in run.items()})

    deep, top = measured({"ndcg_cut.10", "map", "recall.100"}, _DEPTH), measured({"recip_rank"}, 10)
    names = ("ndcg_cut_10", "map", "recip_rank", "recall_100")
    each = {name: deep.get(name, {}) | top.get(name, {}) for name in run}
    return {
        query: {m: values.get(name, 0.0) for m, name in zip(MEASURES, names, strict=True)}
        for query, values in each.items()
    }


def _summary(scores: list[Scores], truncated: int, documents: int) -> Metrics:
    def mean(some: list[Scores], measure: str) -> float | None:
        return fmean(each[measure] for each in some) if some else None

    seen, unseen = ([each for each in scores if each["positive_in_train"] is side] for side in (True, False))
    return {
        **{measure: mean(scores, measure) for measure in MEASURES},
        "queries": len(scores),
        "queries_in_train": sum(each["query_in_train"] for each in scores),
        "queries_seen": len(seen),
        "ndcg@10_seen": mean(seen, "ndcg@10"),
        "ndcg@10_unseen": mean(unseen, "ndcg@10"),
        "truncated_passages": truncated / documents if documents else None,
    }


def _trec(run: dict[str, dict[str, float]]) -> bytes:
    """The format parts its columns by spaces, so a space in an id is written as %20."""
    lines = (
        f"{query.replace(' ', '%20')} Q0 {document.replace(' ', '%20')} {rank} {score!r} headrace\n"
        for query, found in run.items()
        for rank, (document, score) in enumerate(found.items(), 1)
    )
    return "".join(lines).encode()
