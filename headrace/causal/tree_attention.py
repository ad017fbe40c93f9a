"""Attention over a prefix tree, in which each token attends to itself and its ancestors.

`q`, `k`, `v` and the output are `[1, heads, tokens, head_dim]`, and `k` and `v` may have fewer heads. The
tokens are in the depth-first order of `PrefixTree`, so query i attends to key j if j <= i < subtree_ends[j].

On CUDA that rule is a FlexAttention mask. On the CPU, no mask is built and no key is copied:

1. Visit the nodes in order, so that each comes after its ancestors.
2. For each node, run one causal attention call from the queries of its subtree to the node's own keys. The
   causal mask is aligned at the top left, so the node's queries see its keys up to their own position, and
   the queries of its descendants see them all.
3. That call is a softmax over only a part of each query's keys. Merge its output into the running output by
   their log-sum-exps (`lse`), as FlashAttention merges blocks (Dao et al., 2022). The new part's weight is
   exp(node_lse) / (exp(node_lse) + exp(lse)), which is sigmoid(node_lse - lse).
4. In the backward pass, call the kernel's backward for each node with the merged output and log-sum-exps,
   from which it recomputes the probabilities of the full softmax. A key is in one node, so its gradient is
   written once. A query's gradient is summed over its own node and that node's ancestors.

This is the only module that uses aten's private CPU kernels. tests/causal/test_private_apis.py fails if they
change.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from headrace.causal.prefix_tree import Node

# The kernels behind `scaled_dot_product_attention`. Unlike it, they return and take each query's log-sum-exp.
_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _CpuTreeAttention(torch.autograd.Function):
    """Tree attention with one kernel call for each node, in the steps that the module's docstring lists."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, nodes: list[Node], scale: float | None) -> Tensor:
        output = q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
        root_end = 0  # where the subtree of the latest root ends
        for start, end, subtree_end in nodes:
            node, subtree = slice(start, end), slice(start, subtree_end)
            node_output, node_lse = _flash_forward(
                q[:, :, subtree], k[:, :, node], v[:, :, node], 0.0, True, scale=scale
            )
            if start >= root_end:  # a root, so there is nothing to merge with
                output[:, :, subtree] = node_output
                lse[:, :, subtree] = node_lse
                root_end = subtree_end
            else:
                weight = (node_lse - lse[:, :, subtree]).sigmoid()[..., None].to(q.dtype)
                output[:, :, subtree].lerp_(node_output, weight)
                lse[:, :, subtree] = torch.logaddexp(lse[:, :, subtree], node_lse)
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.nodes, ctx.scale = nodes, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, lse = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
        for start, end, subtree_end in ctx.nodes:
            node, subtree = slice(start, end), slice(start, subtree_end)
            inputs = grad_output[:, :, subtree], q[:, :, subtree], k[:, :, node], v[:, :, node]
            merged = output[:, :, subtree], lse[:, :, subtree]
            node_grad_q, grad_k[:, :, node], grad_v[:, :, node] = _flash_backward(
                *inputs, *merged, 0.0, True, scale=ctx.scale
            )
            grad_q[:, :, subtree] += node_grad_q
        return grad_q, grad_k, grad_v, None, None


def cpu_tree_attention(q: Tensor, k: Tensor, v: Tensor, nodes: list[Node], scale: float | None) -> Tensor:
    """Compute tree attention on the CPU, with one kernel call for each node."""
    apply: Callable[..., Tensor] = _CpuTreeAttention.apply
    return apply(q, k, v, nodes, scale)


def make_block_mask(subtree_ends: Tensor) -> Any:
    """Return the FlexAttention `BlockMask` of a tree, given its `subtree_ends`, `[tokens]`."""
    from torch.nn.attention.flex_attention import create_block_mask

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_ends[key])

    return create_block_mask(mask_mod, None, None, len(subtree_ends), len(subtree_ends), subtree_ends.device)


def flex_tree_attention(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, scale: float | None) -> Tensor:
    """Compute tree attention in one FlexAttention call, which on CUDA skips the fully masked blocks."""
    attend = _load_flex_attention(q.is_cuda)
    return attend(q, k, v, block_mask=block_mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


@cache
def _load_flex_attention(needs_compile: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    function: Any = flex_attention
    return torch.compile(function, dynamic=True) if needs_compile else function
