"""Exact search in bounded memory."""

from collections.abc import Iterable

import torch

BLOCK = 8192
_QUERIES_AT_ONCE = 2048


def search(
    queries: torch.Tensor, blocks: Iterable[torch.Tensor], depth: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores and numbers of each query's `depth` best documents, which arrive a block at a time."""
    groups = queries.split(_QUERIES_AT_ONCE)
    best = [(group.new_empty(len(group), 0), group.new_empty(len(group), 0).long()) for group in groups]
    seen = 0
    for block in blocks:
        for place, group in enumerate(groups):
            found = (group @ block.T).topk(min(depth, len(block)))
            scores = torch.cat([best[place][0], found.values], dim=1)
            numbers = torch.cat([best[place][1], found.indices + seen], dim=1)
            kept = scores.topk(min(depth, scores.shape[1]))
            best[place] = kept.values, numbers.gather(1, kept.indices)
        seen += len(block)
    return torch.cat([scores for scores, _ in best]).cpu(), torch.cat([numbers for _, numbers in best]).cpu()
