"""Exact top-k search by dot product, in memory that does not grow with the corpus."""

from collections.abc import Iterable

import torch

MAX_DOCUMENTS_PER_BLOCK = 8192
"""The size of the blocks that callers should pass to `search`."""

_MAX_QUERIES_PER_CHUNK = 2048


def search(
    queries: torch.Tensor, blocks: Iterable[torch.Tensor], top_k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scores and the indices of each query's best documents, best first, on the CPU.

    `queries` is `[queries, dim]`, and each block is `[documents, dim]`. Indices count through all blocks.
    Both results are `[queries, top_k]`, or narrower if there are fewer documents. The blocks are read once,
    and each one's top k is merged into the top k so far.
    """
    chunks = queries.split(_MAX_QUERIES_PER_CHUNK)
    best_scores = [chunk.new_empty(len(chunk), 0) for chunk in chunks]
    best_indices = [chunk.new_empty(len(chunk), 0).long() for chunk in chunks]
    block_start = 0
    for block in blocks:
        for n, chunk in enumerate(chunks):
            block_top = (chunk @ block.T).topk(min(top_k, len(block)))
            scores = torch.cat([best_scores[n], block_top.values], dim=1)
            indices = torch.cat([best_indices[n], block_top.indices + block_start], dim=1)
            top = scores.topk(min(top_k, scores.shape[1]))
            best_scores[n] = top.values
            best_indices[n] = indices.gather(1, top.indices)
        block_start += len(block)
    return torch.cat(best_scores).cpu(), torch.cat(best_indices).cpu()
