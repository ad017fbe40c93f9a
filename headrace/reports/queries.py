"""What a run's report says of a search model: the baselines beside it, and the queries that changed most."""

import json
from typing import NamedTuple

from headrace.scores import QUERIES_FILE, Metrics, RunMetrics
from headrace.store.paths import to_store_path

_TITLES = {"bm25": "BM25", "first_stage": "First stage"}
_METRIC = "ndcg@10"


class QueryChange(NamedTuple):
    """One held-out query's nDCG@10 before and after a run."""

    text: str
    before: float
    after: float
    bm25: float | None
    relevant: list[str]
    first: str | None
    """The document that the new model ranks first."""


class QueryChanges(NamedTuple):
    compared: int
    gained: list[QueryChange]
    """All queries whose score has risen, by how far."""
    lost: list[QueryChange]


def list_baselines(metrics: Metrics) -> dict[str, Metrics]:
    """Return the metrics of what an evaluation has scored besides the model, by a title for each."""
    sources = metrics.get("sources", {})
    return {
        _TITLES.get(name, name): {
            **scores,
            "sources": {source: each.get("baselines", {}).get(name, {}) for source, each in sources.items()},
        }
        for name, scores in metrics.get("baselines", {}).items()
    }


def find_query_changes(metrics: RunMetrics) -> QueryChanges | None:
    """Compare the queries of a run's two evaluations. Return None unless both have such a file."""
    paths = [
        to_store_path(each["files"]) / QUERIES_FILE
        for each in (metrics["before"], metrics["after"])
        if "files" in each
    ]
    if len(paths) < 2 or not all(path.exists() for path in paths):
        return None
    old, new = (
        {(line["source"], line["query"]): line for line in map(json.loads, path.read_bytes().splitlines())}
        for path in paths
    )
    changes = [
        QueryChange(
            line.get("text", line["query"]),  # release 0.1.0 saved only the id
            old[key][_METRIC],
            line[_METRIC],
            line.get("baselines", {}).get("bm25", {}).get(_METRIC),
            line.get("relevant", []),
            line.get("first"),
        )
        for key, line in new.items()
        if key in old
    ]
    changes.sort(key=lambda change: -abs(change.after - change.before))
    gained = [change for change in changes if change.after > change.before]
    return QueryChanges(len(changes), gained, [change for change in changes if change.after < change.before])
