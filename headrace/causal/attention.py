"""An attention function for `transformers` that keeps packed samples apart, with no dense mask.

This is the only module that uses the private `config._attn_implementation`.
tests/causal/test_private_apis.py fails if that changes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from headrace.causal.prefix_tree import PrefixTree
from headrace.causal.tree_attention import cpu_tree_attention, flex_tree_attention, make_block_mask

_IMPLEMENTATION_NAME = "headrace_packed"

WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
"""The names under which models' configs state a limit on how far back a token attends."""


class CannotPackError(Exception):
    """The model has a feature that packed attention does not reproduce. The message says which."""


@dataclass
class Packing:
    """Where the samples lie in the one sequence of a forward pass.

    The model passes it on to the attention function as a keyword argument, so that it is also at hand when
    activation checkpointing recomputes a layer.
    """

    lengths: list[int]
    """The length of each sample."""
    device: torch.device
    tree: PrefixTree | None = None
    """The samples' prefix tree, if the sequence holds only its distinct tokens."""
    min_window: int | None = None
    """The narrowest sliding window that a layer has asked for. The attention function sets it."""
    store: Callable[[torch.nn.Module, Tensor, Tensor], None] | None = None
    """For the prompts of a generation, takes each layer with its keys and values."""
    attend: Callable[[torch.nn.Module, Tensor, Tensor, Tensor, float], Tensor] | None = None
    """For the later steps of a generation, which have a row for each sample, computes the attention."""

    @cached_property
    def block_mask(self) -> Any:
        """The tree's `BlockMask` for FlexAttention, built once for all layers."""
        assert self.tree is not None
        return make_block_mask(torch.from_numpy(self.tree.subtree_ends).to(self.device))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The cumulative lengths from 0, int32 `[samples + 1]`, as variable-length kernels take them."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)


@contextmanager
def packed_attention(model: Any) -> Iterator[None]:
    """Switch the model's text layers to packed attention for the length of the block.

    The block must include the backward pass, in which activation checkpointing runs the layers again.

    The public `model.set_attn_implementation` does not fit: nothing public reads the value to restore, it
    visits every module on each call, and it warns about each model that cannot switch.
    """
    config = model.config.get_text_config()  # a vision tower keeps its own attention
    original = config._attn_implementation
    config._attn_implementation = _IMPLEMENTATION_NAME
    try:
        yield
    finally:
        config._attn_implementation = original


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    packing: Packing | None = None,
    **features: Any,
) -> tuple[Tensor, None]:
    """Compute causal attention within each sample. This is the function that the model's layers call.

    `query` is `[1, heads, tokens, head_dim]`, and `key` and `value` may have fewer heads. The output is
    `[1, tokens, heads, head_dim]`, and no attention weights go with it.
    """
    if packing is None or attention_mask is not None:
        raise CannotPackError("it does not hand the samples' bounds to its attention")
    if any(features.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise CannotPackError("its attention has capped scores, sinks or a position bias")
    packing.min_window = min(filter(None, (packing.min_window, sliding_window)), default=None)

    if packing.attend:
        return packing.attend(module, query, key, value, scaling or query.shape[3] ** -0.5), None
    if packing.store:
        packing.store(module, key, value)

    if packing.tree:
        if torch.is_autocast_enabled(query.device.type):
            query, key, value = (t.to(torch.get_autocast_dtype(t.device.type)) for t in (query, key, value))
        if query.is_cuda:
            return flex_tree_attention(query, key, value, packing.block_mask, scaling).transpose(1, 2), None
        return cpu_tree_attention(query, key, value, packing.tree.nodes, scaling).transpose(1, 2), None

    # One call of the variable-length kernel, which needs half precision and has no dropout.
    if query.is_cuda and torch.is_autocast_enabled("cuda") and not dropout:
        from torch.nn.attention.varlen import varlen_attn

        dtype = torch.get_autocast_dtype("cuda")
        q, k, v = (t[0].transpose(0, 1).to(dtype) for t in (query, key, value))  # [tokens, heads, head_dim]
        max_length = max(packing.lengths)
        output = varlen_attn(
            q,
            k,
            v,
            packing.cu_seqlens,
            packing.cu_seqlens,
            max_length,
            max_length,
            scale=scaling,
            window_size=(sliding_window - 1 if sliding_window else -1, 0),
            enable_gqa=q.shape[1] != k.shape[1],
        )
        assert isinstance(output, Tensor)
        return output[None], None

    # Everywhere else, one call for each sample.
    outputs = []
    for q, k, v in zip(*(t.split(packing.lengths, dim=2) for t in (query, key, value)), strict=True):
        mask = None
        if sliding_window and q.shape[2] > sliding_window:
            mask = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - sliding_window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
