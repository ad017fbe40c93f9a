"""Compares two models on the held-out records that neither has seen, with a confidence interval."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.shards.topics import Mask

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Units:
    """What every model is scored on: the held-out records, and any other units that a learner names."""

    topics: NDArray[np.intp]
    """The number of each unit's topic, from 0. The units of one topic are not independent."""
    records: NDArray[np.intp]
    """How many held-out records each unit stands for. Equal records are one unit."""
    sources: dict[str, Mask]
    """Which units each source with held-out records has, by its name."""

    @property
    def scopes(self) -> list[str | None]:
        """None for all sources together, and then each source if there are several."""
        return [None, *self.sources] if len(self.sources) > 1 else [None]


@dataclass(frozen=True)
class ScoredModel:
    """One model's scores. Every array has an entry for each of the `Units`."""

    run: str | None
    """None for the base model."""
    totals: dict[str, Floats]
    weights: dict[str, Floats]
    """By metric, as `totals` is. A unit that has no score has the weight 0."""
    is_seen: Mask

    def score(self, metric: str, is_used: Mask) -> float:
        """Return a metric over some units, at least one of which has a score."""
        return float(self.totals[metric][is_used].sum() / self.weights[metric][is_used].sum())


class Comparison(NamedTuple):
    """One metric of two models."""

    first: float
    second: float
    topics: int
    half_width: float | None
    """Half the width of the 95% confidence interval of `first - second`. None if there is one topic."""


def select_units(units: Units, metric: str, source: str | None, *models: ScoredModel) -> Mask:
    """Return which units of a source, or of all, every model has a score for and none has seen."""
    is_used = np.ones(len(units.topics), bool) if source is None else units.sources[source].copy()
    for model in models:
        is_used &= ~model.is_seen & (model.weights[metric] > 0)
    return is_used


def compare(
    units: Units, first: ScoredModel, second: ScoredModel, metric: str, source: str | None = None
) -> Comparison | None:
    """Compare two models, or return None if no unit is left to compare them on.

    A metric is a ratio of sums, so its standard error comes from the jackknife, which leaves out one topic at
    a time, the same for both models. The interval uses Student's t. A percentile bootstrap would be too
    narrow for the few dozen topics that a small job holds out.
    """
    is_used = select_units(units, metric, source, first, second)
    if not is_used.any():
        return None
    topics = units.topics[is_used]
    is_present = np.bincount(topics) > 0
    count = int(is_present.sum())
    scores = first.score(metric, is_used), second.score(metric, is_used)
    if count == 1 or not math.isfinite(sum(scores)):
        return Comparison(*scores, count, None)

    def leave_each_out(model: ScoredModel) -> Floats:
        totals, weights = (
            np.bincount(topics, values[metric][is_used])[is_present]
            for values in (model.totals, model.weights)
        )
        return np.asarray((totals.sum() - totals) / (weights.sum() - weights), np.float64)

    standard_error = math.sqrt((count - 1) * (leave_each_out(first) - leave_each_out(second)).var())
    return Comparison(*scores, count, _t_quantile(count - 1) * standard_error)


@cache
def _t_quantile(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # slow to import, and preparation does not need it

    return float(stdtrit(degrees_of_freedom, 0.975))
