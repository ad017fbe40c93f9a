"""Merges samples into prefix trees, so that a token which several begin with is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """The distinct tokens of some samples, depth first: the tokens that see one follow it without a gap."""

    places: NDArray[np.int64]
    """For each token of the samples, end to end, its place among the distinct ones."""
    kept: NDArray[np.int64]
    """For each distinct token, its first place among those of the samples."""
    reach: NDArray[np.int64]
    """For each distinct token, the end of the tokens that see it."""
    nodes: list[tuple[int, int, int]]
    """(start, end, reach) of each run of distinct tokens that the same samples have."""

    @classmethod
    def of(cls, keys: Sequence[Keys]) -> "Tree":
        """`keys` has each sample's tokens, in the order that `forest` gives."""
        shared = [0, *(_common(*pair) for pair in pairwise(keys))]
        reach = np.empty(sum(map(len, keys)) - sum(shared), np.int64)
        places, kept, path, count = [], [], np.empty(0, np.int64), 0
        for each, common, first in zip(keys, shared, accumulate([0, *map(len, keys)]), strict=False):
            path = np.concatenate([path[:common], np.arange(count, count := count + len(each) - common)])
            reach[path] = count
            places.append(path)
            kept.append(np.arange(first + common, first + len(each)))
        starts = [0, *(np.flatnonzero(np.diff(reach)) + 1).tolist(), count]
        nodes = [(start, end, int(reach[start])) for start, end in pairwise(starts)]
        return cls(np.concatenate(places), np.concatenate(kept), reach, nodes)


def forest(keys: Sequence[Keys], targets: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Each tree's samples. A tree has at most `budget` distinct tokens and targets, or else one sample."""
    order = sorted(range(len(keys)), key=lambda number: keys[number].astype(">u8").tobytes())
    shared = [0, *(_common(keys[a], keys[b]) for a, b in pairwise(order))]
    # A cut costs the prefix that its two neighbours share. `costs[n]` is the least for the first n samples.
    costs, cuts = [(0, 0)], [0]
    for end in range(1, len(order) + 1):
        options: list[tuple[int, int, int]] = []
        distinct = trained = 0
        for start in range(end - 1, -1, -1):
            distinct += len(keys[order[start]]) - shared[start]
            trained += targets[order[start]]
            if options and max(distinct + shared[start], trained) > budget:
                break
            options.append((costs[start][0] + shared[start], costs[start][1] + 1, start))
        tokens, trees, start = min(options)
        costs.append((tokens, trees))
        cuts.append(start)
    end = len(order)
    while end:
        yield order[cuts[end] : end]
        end = cuts[end]


def _common(first: NDArray[Any], second: NDArray[Any]) -> int:
    size = min(len(first), len(second))
    differ = first[:size] != second[:size]
    return int(differ.argmax()) if differ.any() else size
