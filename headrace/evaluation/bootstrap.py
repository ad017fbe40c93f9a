"""The paired bootstrap, which compares two models on the same held-out units, such as records or queries."""

from typing import NamedTuple

import numpy as np

from headrace.scores import SCORES_FILE, Scores
from headrace.store.paths import StorePath
from headrace.store.versions import read_versioned

_NUM_RESAMPLES = 2000
_MAX_UNITS = 20_000


class Comparison(NamedTuple):
    """One metric of two models."""

    first: float
    second: float
    interval: tuple[float, float]
    """The 95% confidence interval of `first - second`."""


def compare(first: StorePath, second: StorePath, metric: str) -> Comparison:
    """Compare a metric between two evaluation folders of the same held-out data.

    The metric is a sum over the units, divided by their total weight. Each resample draws units with
    replacement, the same ones for both models, and the interval spans the middle 95% of the differences. The
    seed is fixed, so the same scores always give the same interval.
    """
    first_units = read_versioned(first / SCORES_FILE, Scores).units[metric]
    second_units = read_versioned(second / SCORES_FILE, Scores).units[metric]
    # Shape [units, 3]: the first model's sum, the second model's sum, and the weight.
    table = np.array(
        [(first_units[unit][0], second_units[unit][0], first_units[unit][1]) for unit in sorted(first_units)],
        float,
    )
    if len(table) > _MAX_UNITS:  # adding up interleaved units bounds the cost, and gives the same spread
        bins = np.arange(len(table)) % _MAX_UNITS
        table = np.stack([np.bincount(bins, column) for column in table.T], 1)
    rng = np.random.default_rng(0)
    sums = np.array([table[rng.integers(len(table), size=len(table))].sum(0) for _ in range(_NUM_RESAMPLES)])
    with np.errstate(invalid="ignore"):
        low, high = np.quantile((sums[:, 0] - sums[:, 1]) / sums[:, 2], [0.025, 0.975]).tolist()
    first_sum, second_sum, weight = table.sum(0).tolist()
    return Comparison(first_sum / weight, second_sum / weight, (low, high))
