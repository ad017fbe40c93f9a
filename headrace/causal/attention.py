"""An attention function for `transformers` that keeps packed samples apart, with no dense mask.

This is the only module that uses the private `config._attn_implementation`.
tests/causal/test_private_apis.py fails if that changes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from headrace.causal.prefix_tree import PrefixTree
from headrace.causal.sample_attention import Bounds, SampleAttention, to_autocast_dtype
from headrace.causal.tree_attention import TreeAttention

_IMPLEMENTATION_NAME = "headrace_packed"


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
    def tree_attention(self) -> TreeAttention:
        assert self.tree is not None
        return TreeAttention(self.tree, self.device)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.lengths, self.device)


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

    query, key, value = to_autocast_dtype(query, key, value)
    if packing.attend:
        return packing.attend(module, query, key, value, scaling or query.shape[3] ** -0.5), None
    if packing.store:
        packing.store(module, key, value)

    inputs = [each.float() if _is_faster_in_fp32(query) else each for each in (query, key, value)]
    with torch.autocast(query.device.type, enabled=False):
        if packing.tree:
            output = packing.tree_attention(*inputs, scale=scaling).transpose(1, 2)
        else:
            bounds = packing.bounds
            output = SampleAttention(bounds, bounds, True, scaling, sliding_window, dropout)(*inputs)
    return output.to(query.dtype), None


def _is_faster_in_fp32(query: Tensor) -> bool:
    """The CPU's kernel gains from half precision only with Intel's AMX."""
    return query.is_cpu and query.dtype.itemsize == 2 and not _has_amx()


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
