"""Dropout that is cheap on the CPU, where torch's takes half of the time of training a small encoder.

torch draws a double for each element, on one thread, and computes attention with dropout in fp32 whatever the
precision. This takes 16 random bits for each element, and keeps the precision.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEVELS = 1 << 16


def fast_dropout(model: Any) -> AbstractContextManager[Any]:
    """Return the context for one forward pass of a `transformers` model. Masks follow torch's seed.

    Activation checkpointing repeats the pass outside this context, so such a model keeps torch's own.
    """
    applies = model.training and model.device.type == "cpu"
    applies = applies and not any(getattr(each, "gradient_checkpointing", False) for each in model.modules())
    return _FastDropout() if applies else nullcontext()


class _FastDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))  # type: ignore[no-untyped-call]


def _draw_mask(like: Tensor, p: float) -> tuple[Tensor, float]:
    """Return ones for the elements that are kept and zeros for the others, and the share that is kept."""
    dropped = min(round(p * _LEVELS), _LEVELS - 1)
    generator = np.random.SFC64(int(torch.randint(1 << 62, ())))
    bits = generator.random_raw(-(-like.numel() // 4)).view(np.uint16)[: like.numel()]
    is_kept = torch.from_numpy((bits >= dropped).view(np.uint8))
    return is_kept.view(like.shape).to(like.dtype), 1 - dropped / _LEVELS


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1) or inplace:
        return functional.dropout(input, p, training, inplace)
    mask, share = _draw_mask(input, p)
    return input * mask / share


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Compute `scaled_dot_product_attention`, with dropout on the attention weights."""
    if not 0 < dropout_p < 1 or options.get("is_causal") or options.get("enable_gqa"):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options)
    scores = (query * (options.get("scale") or 1 / math.sqrt(query.shape[-1]))) @ key.transpose(-1, -2)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(scores.dtype).min / 2)
    if attn_mask is not None:
        scores = scores.add_(attn_mask.to(scores.dtype))
    mask, share = _draw_mask(scores, dropout_p)
    return (scores.softmax(-1) * mask) @ value / share


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attend,
}
