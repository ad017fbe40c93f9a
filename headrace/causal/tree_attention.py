"""Attention over a prefix tree: a token sees its ancestors. Tensors are [1, heads, tokens, width]."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Nodes = list[tuple[int, int, int]]

# The kernels of `scaled_dot_product_attention`. Unlike it, they give and take each query's log-sum-exp.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _ByNode(torch.autograd.Function):
    """For the CPU: one causal call for each node, from its subtree's queries to its own keys.

    The calls' results are merged by their log-sum-exps, so no key is copied and there is no mask.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, nodes: Nodes, scale: float | None) -> Tensor:
        output = q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        sums, seen = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32)), 0
        for start, end, reach in nodes:
            own, below = slice(start, end), slice(start, reach)
            part, lse = _FORWARD(q[:, :, below], k[:, :, own], v[:, :, own], 0.0, True, scale=scale)
            if start >= seen:  # a root
                output[:, :, below], sums[:, :, below], seen = part, lse, reach
            else:
                output[:, :, below].lerp_(part, (lse - sums[:, :, below]).sigmoid()[..., None].to(q.dtype))
                sums[:, :, below] = torch.logaddexp(sums[:, :, below], lse)
        ctx.save_for_backward(q, k, v, output, sums)
        ctx.nodes, ctx.scale = nodes, scale
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, sums = ctx.saved_tensors
        dq, dk, dv = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
        for start, end, reach in ctx.nodes:
            own, below = slice(start, end), slice(start, reach)
            inputs = slope[:, :, below], q[:, :, below], k[:, :, own], v[:, :, own]
            results = output[:, :, below], sums[:, :, below]
            part, dk[:, :, own], dv[:, :, own] = _BACKWARD(*inputs, *results, 0.0, True, scale=ctx.scale)
            dq[:, :, below] += part
        return dq, dk, dv, None, None


by_node: Callable[[Tensor, Tensor, Tensor, Nodes, float | None], Tensor] = _ByNode.apply


def block_mask(reach: Tensor) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < reach[key])

    return create_block_mask(sees, None, None, len(reach), len(reach), reach.device)


def flex(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None) -> Tensor:
    """For CUDA: one call, which skips the blocks in which no query sees a key."""
    return _flex(q.is_cuda)(q, k, v, block_mask=mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


@cache
def _flex(compiled: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    function: Any = flex_attention
    return torch.compile(function, dynamic=True) if compiled else function
