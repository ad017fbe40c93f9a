"""Prefix trees (tries) of samples, in which a prefix that several samples share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

TokenKeys = NDArray[np.int64]
"""One number for each token of a sample, normally its id. Samples share a prefix as far as these agree."""


class Node(NamedTuple):
    """A run of tokens without a branch, at `[start, end)`. Its descendants lie at `[end, subtree_end)`."""

    start: int
    end: int
    subtree_end: int


@dataclass(frozen=True)
class PrefixTree:
    """The distinct tokens of some samples, in depth-first order.

    Tokens of different samples are the same token if the samples agree up to and including them. In this
    order a token's descendants, which are the tokens that attend to it, follow it without a gap. For the
    samples `a b c` and `a b d e`:

        distinct tokens  a b c d e
        subtree_ends     5 5 3 5 5
        first_indices    0 1 2 5 6
        inverse_indices  0 1 2 0 1 3 4
        nodes            (0, 2, 5) (2, 3, 3) (3, 5, 5)
    """

    inverse_indices: NDArray[np.int64]
    """For each token of the concatenated samples, its index among the distinct tokens."""
    first_indices: NDArray[np.int64]
    """For each distinct token, the index of its first occurrence in the concatenated samples."""
    subtree_ends: NDArray[np.int64]
    """For each distinct token, the index after its last descendant."""
    nodes: list[Node]
    """The nodes, in the same order."""

    @classmethod
    def build(cls, samples: Sequence[TokenKeys]) -> Self:
        """Build the tree of samples that are sorted, as `partition_into_trees` leaves them.

        Sorting puts each sample next to the one with which it shares most, so one pass suffices.
        """
        shared_lengths = [0, *(common_prefix_length(*pair) for pair in pairwise(samples))]
        subtree_ends = np.empty(sum(map(len, samples)) - sum(shared_lengths), np.int64)
        inverse_indices, first_indices = [], []
        path = np.empty(0, np.int64)  # the current sample, as indices of distinct tokens
        distinct_count = offset = 0
        for keys, shared in zip(samples, shared_lengths, strict=False):
            new_count = len(keys) - shared
            path = np.concatenate([path[:shared], np.arange(distinct_count, distinct_count + new_count)])
            distinct_count += new_count
            subtree_ends[path] = distinct_count
            inverse_indices.append(path)
            first_indices.append(np.arange(offset + shared, offset + len(keys)))
            offset += len(keys)
        bounds = [0, *(np.flatnonzero(np.diff(subtree_ends)) + 1).tolist(), distinct_count]
        nodes = [Node(start, end, int(subtree_ends[start])) for start, end in pairwise(bounds)]
        return cls(np.concatenate(inverse_indices), np.concatenate(first_indices), subtree_ends, nodes)


def partition_into_trees(
    samples: Sequence[TokenKeys], target_counts: Sequence[int], max_tokens: int
) -> Iterator[list[int]]:
    """Yield the indices of each tree's samples, in the order that `PrefixTree.build` needs.

    A tree has at most `max_tokens` distinct tokens and at most as many targets, or else a single sample.

    The samples are sorted, and that order is cut into trees. Each cut costs the prefix that its two
    neighbours share, which is then computed twice. Dynamic programming finds the cuts that repeat the fewest
    tokens, and among those the ones that make the fewest trees.
    """
    order = sorted(range(len(samples)), key=lambda index: samples[index].astype(">u8").tobytes())
    shared_lengths = [0, *(common_prefix_length(samples[a], samples[b]) for a, b in pairwise(order))]
    # For the first n samples, `costs[n]` is the least (repeated tokens, trees), and the last of those trees
    # begins at `last_cuts[n]`.
    costs = [(0, 0)]
    last_cuts = [0]
    for end in range(1, len(order) + 1):
        candidates: list[tuple[int, int, int]] = []
        new_tokens = targets = 0
        for start in range(end - 1, -1, -1):
            new_tokens += len(samples[order[start]]) - shared_lengths[start]
            targets += target_counts[order[start]]
            if candidates and max(new_tokens + shared_lengths[start], targets) > max_tokens:
                break
            candidates.append((costs[start][0] + shared_lengths[start], costs[start][1] + 1, start))
        repeated_tokens, trees, start = min(candidates)
        costs.append((repeated_tokens, trees))
        last_cuts.append(start)
    end = len(order)
    while end:
        yield order[last_cuts[end] : end]
        end = last_cuts[end]


def common_prefix_length(first: TokenKeys, second: TokenKeys) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
