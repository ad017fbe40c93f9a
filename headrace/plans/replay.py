"""Chooses the old records that a night replays. docs/reference/replay.md states the rules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.plans.seeds import derive_seed

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, order some records so that any number of the first lie evenly among all."""
_RECENT_NIGHTS = 3
_RECENT_SHARE = 0.2
"""The share of the replay that goes to what the last nights added, whatever its wait."""


@dataclass(frozen=True)
class ReplaySource:
    """The training records of one source. Every array has an entry for each, in source order."""

    weight: float | None
    tokens: NDArray[np.int64]
    is_new: NDArray[np.bool_]
    age: NDArray[np.int64]
    """The number of runs since the record was first learnt, from 1. Records of one age form a cohort."""
    wait: NDArray[np.int64]
    """The number of runs since the record was last trained on, from 1."""


def choose_records(sources: Sequence[ReplaySource], ratio: float, seed: int) -> list[NDArray[np.bool_]]:
    """Return which records of each source to train on: the new ones, and `ratio` old ones for each."""
    quota = round(ratio * sum(int(source.is_new.sum()) for source in sources))
    turns = np.concatenate([_find_turns(source, derive_seed(seed, n)) for n, source in enumerate(sources)])
    is_chosen = np.concatenate([source.is_new for source in sources])
    old = np.flatnonzero(~is_chosen)
    is_chosen[old[np.argsort(turns[old], kind="stable")[:quota]]] = True
    return np.split(is_chosen, np.cumsum([len(source.is_new) for source in sources])[:-1])


def _find_turns(source: ReplaySource, seed: int) -> NDArray[np.float64]:
    """Return when each old record's turn comes. Those of all sources are taken in that order.

    A cohort gives each of its turns to the record that has waited longest.
    """
    old = np.flatnonzero(~source.is_new)
    turns = np.zeros(len(source.is_new))
    if not len(old):
        return turns
    old = old[np.lexsort((-source.wait[old], source.age[old]))]
    waits = source.wait[old]
    ages, starts, cohorts = np.unique(source.age[old], return_index=True, return_inverse=True)
    ranks = np.arange(len(old)) - starts[cohorts]
    phases = (derive_seed(seed, "phase") % 2**32 / 2**32 + np.arange(len(starts)) * _GOLDEN_RATIO) % 1
    old = old[np.lexsort(((phases[cohorts] + ranks * _GOLDEN_RATIO) % 1, -waits, cohorts))]
    turns[old] = (ranks + phases[cohorts]) / _find_rates(
        ages, np.bincount(cohorts), np.add.reduceat(waits, starts)
    )[cohorts]
    if source.weight:  # the source that is furthest below its share of the night's tokens goes next
        old = old[np.argsort(turns[old], kind="stable")]
        tokens = source.tokens[old]
        turns[old] = (source.tokens[source.is_new].sum() + np.cumsum(tokens) - tokens / 2) / source.weight
    return turns


def _find_rates(
    ages: NDArray[np.int64], sizes: NDArray[np.int64], waits: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return how often each cohort has a turn, given the sum of its records' waits.

    Going by the waits alone would all but leave out what the last nights added. A model has met that only
    once, and forgets it first.
    """
    recency = np.where((ages <= _RECENT_NIGHTS) & (ages < ages.max()), sizes / ages, 0)
    if not recency.any():
        return waits.astype(np.float64)
    return np.asarray((1 - _RECENT_SHARE) * waits + _RECENT_SHARE * waits.sum() * recency / recency.sum())
