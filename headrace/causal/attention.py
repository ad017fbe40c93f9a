"""Attention within each sample of a packed sequence or a prefix tree, with no dense mask."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from headrace.causal.prefix_tree import Tree
from headrace.causal.tree_attention import block_mask, by_node, flex

_NAME = "headrace_packed"


class CannotPack(Exception):
    """The model's attention has a feature that is not reproduced here."""


@dataclass
class Packing:
    """Reaches the attention function as a keyword, so it is there too when activations are recomputed."""

    lengths: list[int]
    device: torch.device
    tree: Tree | None = None
    window: int | None = None
    """The narrowest sliding window that a layer has asked for."""

    @cached_property
    def block_mask(self) -> Any:
        assert self.tree is not None
        return block_mask(torch.from_numpy(self.tree.reach).to(self.device))

    @cached_property
    def offsets(self) -> torch.Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)


@contextmanager
def packed_attention(model: Any) -> Iterator[None]:
    """The block must hold the backward pass too."""
    config = model.config.get_text_config()  # a vision tower keeps its own attention
    original = config._attn_implementation
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = original


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, width]; key and value may have fewer heads
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    packing: Packing | None = None,
    **features: Any,
) -> tuple[torch.Tensor, None]:
    if packing is None or attention_mask is not None:
        raise CannotPack("it does not hand the samples' bounds to its attention")
    if any(features.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise CannotPack("its attention has capped scores, sinks or a position bias")
    packing.window = min(filter(None, (packing.window, sliding_window)), default=None)

    if packing.tree:
        if torch.is_autocast_enabled(query.device.type):
            query, key, value = (t.to(torch.get_autocast_dtype(t.device.type)) for t in (query, key, value))
        if query.is_cuda:
            return flex(query, key, value, packing.block_mask, scaling).transpose(1, 2), None
        return by_node(query, key, value, packing.tree.nodes, scaling).transpose(1, 2), None

    if query.is_cuda and torch.is_autocast_enabled("cuda") and not dropout:
        from torch.nn.attention.varlen import varlen_attn

        kind = torch.get_autocast_dtype("cuda")
        q, k, v = (each[0].transpose(0, 1).to(kind) for each in (query, key, value))
        offsets, longest = packing.offsets, max(packing.lengths)
        window = (sliding_window - 1 if sliding_window else -1, 0)
        grouped = q.shape[1] != k.shape[1]
        output = varlen_attn(
            q, k, v, offsets, offsets, longest, longest, scale=scaling, window_size=window, enable_gqa=grouped
        )
        assert isinstance(output, torch.Tensor)
        return output[None], None

    outputs = []
    for q, k, v in zip(*(each.split(packing.lengths, dim=2) for each in (query, key, value)), strict=True):
        mask = None
        if sliding_window and q.shape[2] > sliding_window:
            mask = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - sliding_window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(_NAME, _attend)
