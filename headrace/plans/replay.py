"""Chooses the old records that a night replays. docs/reference/replay.md states the rules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.plans.seeds import derive_seed

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, modulo 1, order some records so that any number of the first lie evenly among all."""


@dataclass(frozen=True)
class ReplaySource:
    """The training records of one source. Every array has an entry for each, in source order."""

    weight: float | None
    tokens: NDArray[np.int64]
    is_new: NDArray[np.bool_]
    cohort: NDArray[np.int64]
    """The same number for all records that were first learnt together."""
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

    A cohort takes turns at a rate that is the sum of its records' waits, and gives each to the one that has
    waited longest. Going by the wait alone would leave what the last nights added without any replay until
    all else has had its turn, and that is what a model forgets first.
    """
    old = np.flatnonzero(~source.is_new)
    turns = np.zeros(len(source.is_new))
    if not len(old):
        return turns
    old = old[np.lexsort((-source.wait[old], source.cohort[old]))]
    waits = source.wait[old]
    _, starts, cohorts = np.unique(source.cohort[old], return_index=True, return_inverse=True)
    ranks = np.arange(len(old)) - starts[cohorts]
    phases = (derive_seed(seed, "phase") % 2**32 / 2**32 + np.arange(len(starts)) * _GOLDEN_RATIO) % 1
    old = old[np.lexsort(((phases[cohorts] + ranks * _GOLDEN_RATIO) % 1, -waits, cohorts))]
    turns[old] = (ranks + phases[cohorts]) / np.add.reduceat(waits, starts)[cohorts]
    if source.weight:  # the source that is furthest below its share of the night's tokens goes next
        old = old[np.argsort(turns[old], kind="stable")]
        tokens = source.tokens[old]
        turns[old] = (source.tokens[source.is_new].sum() + np.cumsum(tokens) - tokens / 2) / source.weight
    return turns
