"""Attention over a prefix tree, in which each token attends to itself and its ancestors.

`q`, `k`, `v` and the output are `[1, heads, tokens, head_dim]`, and `k` and `v` may have fewer heads. The
tokens are in the depth-first order of `PrefixTree`, so query i attends to key j if j <= i < subtree_ends[j].

On CUDA that rule is a FlexAttention mask, which is built by blocks of tokens. Where that kernel does not
work, each node attends to a copy of its ancestors' keys. On the CPU, no mask is built and no key is copied:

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
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from headrace.causal.kernels import TRIAL_TOKENS, Attend, Kernel
from headrace.causal.prefix_tree import Node, PrefixTree

_BLOCK = 128
_MIN_BLOCKS = 2
"""With fewer, FlexAttention would compile further kernels."""
_CPU_NODE_TOKENS = 128
"""The CPU's kernel skips masked keys only in blocks of 512, so shorter nodes waste less."""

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


@dataclass
class TreeAttention:
    """Attention over one tree. All layers of a pass share it."""

    tree: PrefixTree
    device: torch.device

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
        if not q.is_cuda:
            apply: Callable[..., Tensor] = _CpuTreeAttention.apply
            return apply(q, k, v, self._short_nodes, scale)
        if q.dtype == torch.float32 and not torch.is_grad_enabled():  # a probe, which needs no compiling
            return self.by_node(q, k, v, scale)
        return FLEX.run(partial(self.flex, scale=scale), partial(self.by_node, scale=scale), q, k, v, scale)

    def flex(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """Make one FlexAttention call, which skips the fully masked blocks."""
        tokens, is_grouped = q.shape[2], q.shape[1] != k.shape[1]
        # Other strides would compile another kernel than the one that has had its trial.
        padded = (pad(each, (0, 0, 0, self.block_mask.shape[-1] - tokens)).contiguous() for each in (q, k, v))
        attend = _load_flex_attention(q.is_cuda)
        return attend(*padded, block_mask=self.block_mask, scale=scale, enable_gqa=is_grouped)[:, :, :tokens]

    def by_node(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """Make one call for each node, with a copy of its ancestors' keys. This works everywhere."""
        from torch.nn.attention.bias import causal_lower_right

        path: list[Node] = []
        outputs = []
        for node in self.tree.nodes:
            path = [*(ancestor for ancestor in path if ancestor.subtree_end > node.start), node]
            keys, values = (
                torch.cat([each[:, :, start:end] for start, end, _ in path], 2) for each in (k, v)
            )
            keys, values = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (keys, values))
            queries, mask = q[:, :, node.start : node.end], (node.end - node.start, keys.shape[2])
            outputs.append(
                scaled_dot_product_attention(queries, keys, values, causal_lower_right(*mask), scale=scale)
            )
        return torch.cat(outputs, 2)

    @cached_property
    def _short_nodes(self) -> list[Node]:
        """The same tree, with each long node as a chain of equal parts."""
        nodes = []
        for start, end, subtree_end in self.tree.nodes:
            count = -(-(end - start) // _CPU_NODE_TOKENS)
            bounds = [start + (end - start) * part // count for part in range(count + 1)]
            nodes += [Node(*span, subtree_end) for span in pairwise(bounds)]
        return nodes

    @cached_property
    def block_mask(self) -> Any:
        """The `BlockMask` for whole blocks of tokens. A token of the padding attends only to itself."""
        from torch.nn.attention.flex_attention import BlockMask

        tokens = len(self.tree.subtree_ends)
        size = max(-(-tokens // _BLOCK), _MIN_BLOCKS) * _BLOCK
        ends = torch.cat([torch.from_numpy(self.tree.subtree_ends), torch.arange(tokens, size) + 1])
        key_starts = torch.arange(0, size, _BLOCK)
        query_starts, (min_ends, max_ends) = key_starts[:, None], ends.view(-1, _BLOCK).aminmax(dim=1)
        is_full = (key_starts < query_starts) & (query_starts + _BLOCK <= min_ends)
        is_partial = (key_starts <= query_starts) & (query_starts < max_ends) & ~is_full
        ends = ends.to(self.device)

        def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key])

        def list_blocks(is_listed: Tensor) -> tuple[Tensor, Tensor]:
            """Return how many key blocks each query block has, and their indices followed by the others'."""
            counts, indices = is_listed.sum(1), is_listed.int().argsort(dim=1, descending=True, stable=True)
            return counts[None, None].int().to(self.device), indices[None, None].int().to(self.device)

        return BlockMask.from_kv_blocks(*list_blocks(is_partial), *list_blocks(is_full), _BLOCK, mask_mod)


def _trial(device: torch.device, scale: float | None) -> tuple[Attend, Attend]:
    """Two samples that share more than a block, with `TRIAL_TOKENS` distinct tokens."""
    shared, own = 150, (TRIAL_TOKENS - 150) // 2
    samples = [np.array([0] * shared + [branch] * own) for branch in (1, 2)]
    attention = TreeAttention(PrefixTree.build(samples), device)
    return partial(attention.flex, scale=scale), partial(attention.by_node, scale=scale)


FLEX = Kernel("FlexAttention", _trial)


@cache
def _load_flex_attention(needs_compile: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    function: Any = flex_attention
    return torch.compile(function, dynamic=True) if needs_compile else function
