"""The results of an evaluation: its metrics, and the per-example scores by which two models are compared."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import msgspec

from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned

SCORES_FILE = "scores.json"
"""The name under which `Scores` is saved in an evaluation's folder."""
SCORES_REVISION = 1

QUERIES_FILE = "queries.jsonl"
"""The file in the evaluation of a search model that has a line for each query."""

Metrics = Mapping[str, Any]
"""The metrics of one evaluation, as JSON values. Each built-in learner has a `TypedDict` for its own."""


class RunMetrics(TypedDict):
    """The held-out metrics of a run."""

    before: Metrics
    """The metrics of the model that it started from. Empty if garbage collection has freed that model."""
    after: Metrics
    """The metrics of the trained model."""


class Scores(Versioned):
    """One model's score on each held-out *unit*, such as a record or a query.

    The gate compares two models unit by unit, so a unit must have the same name and weight for every model.
    Name it by its record's `record_id`, in hexadecimal. The gate then knows its source and its topic, and
    leaves it out if a model has seen it. A unit of another name is taken to be independent and unseen. A
    learner receives an empty `Scores` as `Scoring.units`, and fills it while it evaluates:

        record_id = shard.value("record_id", index).hex()
        scoring.units.add("loss", record_id, summed_loss, weight=num_tokens)
        scoring.units.add("accuracy", record_id, float(is_correct))

    A metric's value is the sum of its units' totals, divided by the sum of their weights.

    `add` is stable for plugins. The other members are the engine's, and may change.
    """

    units: dict[str, dict[str, tuple[float | None, float]]] = msgspec.field(default_factory=dict)
    """By metric and then by unit, the total and the weight. A total that is not finite is saved as None."""
    revision: int = 0
    """How the built-in learners named the units. In 0, that of release 0.1.0, some used no `record_id`."""

    def add(self, metric: str, unit: str, total: float, weight: float = 1.0) -> None:
        """Add to a unit's total and weight. Calls for the same metric and unit accumulate.

        `total` is a sum and not a mean: for a loss per token, pass the summed loss and the number of tokens.
        """
        units = self.units.setdefault(metric, {})
        old_total, old_weight = units.get(unit, (0.0, 0.0))
        units[unit] = (math.nan if old_total is None else old_total) + total, old_weight + weight

    def save(self, folder: StorePath) -> None:
        """Write the scores into an evaluation's folder."""
        self.revision = SCORES_REVISION
        write_file(folder / SCORES_FILE, msgspec.json.encode(self))


def list_confusions(metrics: Metrics) -> dict[str, list[dict[str, Any]]]:
    """Return each list of the commonest confusions in an evaluation's metrics, by a title for it."""
    sources = metrics.get("sources", {})
    return {
        f"Commonest confusions{f' on {source}' * (len(sources) > 1)} ({name.partition('/')[0]})": rows
        for source, values in sources.items()
        for name, rows in values.items()
        if name.endswith("/confusions") and rows
    }


def strip_quotes(metrics: Metrics) -> Metrics:
    """Return an evaluation's metrics without the confusions, which quote records and replies."""
    return {
        name: strip_quotes(value) if isinstance(value, dict) else value
        for name, value in metrics.items()
        if not name.endswith("/confusions")
    }
