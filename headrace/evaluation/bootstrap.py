"""The paired bootstrap, which compares two models on the same held-out units."""

import numpy as np

from headrace.scores import FILE, Scores
from headrace.store.paths import StorePath
from headrace.store.versions import read_versioned

_RESAMPLES = 2000


_MOST_UNITS = 20_000


def compare(first: StorePath, second: StorePath, metric: str) -> tuple[float, float, tuple[float, float]]:
    """The metric in two evaluations, and a paired 95% bootstrap interval of their difference."""
    ours, theirs = (read_versioned(folder / FILE, Scores).units[metric] for folder in (first, second))
    table = np.array([(ours[unit][0], theirs[unit][0], ours[unit][1]) for unit in sorted(ours)], float)
    if len(table) > _MOST_UNITS:  # sums of interleaved units have the same spread, at a bounded cost
        table = np.stack([np.bincount(np.arange(len(table)) % _MOST_UNITS, column) for column in table.T], 1)
    random = np.random.default_rng(0)
    sums = np.array([table[random.integers(len(table), size=len(table))].sum(0) for _ in range(_RESAMPLES)])
    with np.errstate(invalid="ignore"):
        low, high = np.quantile((sums[:, 0] - sums[:, 1]) / sums[:, 2], [0.025, 0.975]).tolist()
    own, other, weight = table.sum(0).tolist()
    return own / weight, other / weight, (low, high)
