"""Attention over samples that lie end to end, in which each sample attends only to its own keys."""

from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from headrace.causal.kernels import TRIAL_TOKENS, Attend, Kernel


@dataclass
class Bounds:
    """Where the samples lie in a sequence. All layers of a pass share one."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The cumulative lengths from 0, int32 `[samples + 1]`, as variable-length kernels take them."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32).to(self.device)


@dataclass(frozen=True)
class SampleAttention:
    """Takes `q`, `k` and `v` as `[1, heads, tokens, head_dim]`, and returns `[1, tokens, heads, head_dim]`.

    `k` and `v` may have fewer heads.
    """

    queries: Bounds
    keys: Bounds
    is_causal: bool = True
    scale: float | None = None
    window: int | None = None
    dropout: float = 0.0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cuda and q.dtype != torch.float32 and not self.dropout:
            return VARLEN.run(self.in_one_call, self.by_sample, q, k, v, self.is_causal, bool(self.window))
        return self.by_sample(q, k, v)

    def in_one_call(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Use the variable-length kernel, which needs CUDA and half precision, and has no dropout."""
        from torch.nn.attention.varlen import varlen_attn

        group = q.shape[1] // k.shape[1]
        options = {"enable_gqa": group > 1} if "enable_gqa" in signature(varlen_attn).parameters else {}
        if group > 1 and not options:  # torch 2.11
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        output: Tensor = varlen_attn(  # type: ignore[assignment]
            q[0].transpose(0, 1),
            k[0].transpose(0, 1),
            v[0].transpose(0, 1),
            self.queries.cu_seqlens,
            self.keys.cu_seqlens,
            max(self.queries.lengths),
            max(self.keys.lengths),
            scale=self.scale,
            window_size=(self.window - 1 if self.window else -1, 0 if self.is_causal else -1),
            **options,  # type: ignore[arg-type]
        )
        return output[None]

    def by_sample(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Make one call for each sample, which works everywhere."""
        if q.is_cuda:  # with grouped heads, torch would fall back to a kernel whose memory is quadratic
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        outputs, is_grouped = [], q.shape[1] != k.shape[1]
        splits = q.split(self.queries.lengths, 2), *(each.split(self.keys.lengths, 2) for each in (k, v))
        for query, key, value in zip(*splits, strict=True):
            mask, length = None, query.shape[2]
            if self.window and length > self.window:
                mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - self.window)
            is_causal = self.is_causal and mask is None
            output = scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal, scale=self.scale, enable_gqa=is_grouped
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)


def to_autocast_dtype(*tensors: Tensor) -> list[Tensor]:
    """Convert attention's inputs as `autocast` would, which does not cover the kernels that are used here."""
    device_type = tensors[0].device.type
    if not torch.is_autocast_enabled(device_type):
        return list(tensors)
    return list(map(partial(Tensor.to, dtype=torch.get_autocast_dtype(device_type)), tensors))


def _trial(device: torch.device, is_causal: bool = True, has_window: bool = False) -> tuple[Attend, Attend]:
    bounds = Bounds([150, 1, TRIAL_TOKENS - 151], device)
    attention = SampleAttention(bounds, bounds, is_causal, window=100 if has_window else None)
    return attention.in_one_call, attention.by_sample


VARLEN = Kernel("The variable-length kernel", _trial)
