"""The score of each held-out unit, such as a record or query, by which two models are compared."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import msgspec

from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned

FILE = "scores.json"

Metrics = Mapping[str, Any]
"""The metrics of one evaluation, as JSON values. Each built-in learner has a `TypedDict` for its own."""


class RunMetrics(TypedDict):
    """The held-out metrics of a run."""

    before: Metrics
    """Those of the model that it started from. Empty if garbage collection has freed that model."""
    after: Metrics
    """Those of the trained model."""


class Scores(Versioned):
    units: dict[str, dict[str, tuple[float | None, float]]] = msgspec.field(default_factory=dict)
    """By metric and unit: a sum and its weight. The metric is the ratio of their totals."""

    def add(self, metric: str, unit: str, total: float, weight: float = 1.0) -> None:
        units = self.units.setdefault(metric, {})
        before, before_weight = units.get(unit, (0.0, 0.0))
        units[unit] = (math.nan if before is None else before) + total, before_weight + weight

    def save(self, folder: StorePath) -> None:
        write_file(folder / FILE, msgspec.json.encode(self))
