"""The `first_stage` stage: finds the passages that a reranker is given for each query that is scored.

They go into the source's table `candidates`. So a new first stage is new held-out data, on which every model
is scored again.
"""

import pyarrow as pa

from headrace.manifest import SourceEntry
from headrace.plugins.retrieval.ranking import Ranker
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.source_data import SourceData
from headrace.shards.parts import Listing
from headrace.shards.shard import Shard, put_table
from headrace.steps.stage import StageOutput, Workspace, run_cached
from headrace.store import Store

_SCHEMA = pa.schema(
    {"query": pa.uint64(), "passages": pa.list_(pa.uint64()), "scores": pa.list_(pa.float32())}
)

Candidates = dict[int, dict[int, float]]
"""By the key of a query, the first stage's score for the key of each passage, best first."""


def add_candidates(workspace: Workspace, listing: Listing) -> Listing:
    """Run the stage on one source, or reuse its cached result."""
    data = SourceData(workspace, listing)
    ranker = Ranker(workspace, data.settings.first_stage)
    cache_key = "first_stage", ranker.identity, data.settings.depth, data.split_key
    return run_cached(workspace, listing, cache_key, lambda: _build_table(data, ranker))


def find_candidates(ranker: Ranker, queries: list[str], passages: dict[int, str], depth: int) -> Candidates:
    """Rank some passages, which are given by their keys, for each query."""
    keys, rankings = list(passages), ranker.rank(queries, list(passages.values()), depth)
    return {
        text_key(query): dict(
            zip([keys[n] for n in ranking.indices.tolist()], ranking.scores.tolist(), strict=True)
        )
        for query, ranking in zip(queries, rankings, strict=True)
    }


def read_candidates(store: Store, source: SourceEntry) -> Candidates:
    rows = [
        row
        for digest in source.tables.get("candidates", ())
        for row in Shard(store, digest).table.to_pylist()
    ]
    return {row["query"]: dict(zip(row["passages"], row["scores"], strict=True)) for row in rows}


def _build_table(data: SourceData, ranker: Ranker) -> StageOutput:
    """Search the corpus, or without one the passages of the samples that are not trained on."""
    train_ids = set(map(id, data.train_samples))
    groups = [sample.group for sample in data.samples if id(sample) not in train_ids]
    if not groups:
        return StageOutput()
    texts = (text for group in groups for text in (*group.positives, *group.negatives))
    passages = dict(data.corpus.scan()) or {text_key(text): text for text in texts}
    queries = list(dict.fromkeys(group.query for group in groups))
    found = find_candidates(ranker, queries, passages, data.settings.depth)
    rows = [
        {"query": query, "passages": list(hits), "scores": list(hits.values())}
        for query, hits in found.items()
    ]
    return StageOutput(
        notes={
            "scored queries for which the first stage finds nothing": sum(not hits for hits in found.values())
        },
        tables={"candidates": [put_table(data.store, pa.Table.from_pylist(rows, _SCHEMA))]},
    )
