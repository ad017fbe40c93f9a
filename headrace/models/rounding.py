"""Converts weights to half precision without losing a small update, such as a merged LoRA's.

Such an update is mostly smaller than the gap between two bf16 numbers, and starts from one of them. Rounding
to the nearest number therefore takes most of it back. Stochastic rounding keeps it on average.
"""

from functools import lru_cache

import torch
from torch import Tensor

from headrace.models.resolve import Model
from headrace.parallel.fsdp import Move

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_NOISE_LENGTH = 1_000_003
"""A prime, so that the rows of a matrix get different noise."""


def choose_move(model: Model) -> Move:
    """Return how this model's weights get to a device and a precision."""
    return move_stochastically if (model.with_weights() / "adapter").is_dir() else Tensor.to


def move_stochastically(weight: Tensor, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Round each fp32 number up or down, the nearer the likelier. A seed always gives the same result."""
    if weight.dtype != torch.float32 or dtype not in _DROPPED_BITS:
        return weight.to(device, dtype)
    mask, rounded = (1 << _DROPPED_BITS[dtype]) - 1, torch.empty(weight.shape, dtype=dtype, device=device)
    noise = _draw_noise(device, seed) & mask
    pieces = (each.reshape(-1).split(_NOISE_LENGTH) for each in (weight.detach(), rounded))
    for wide, narrow in zip(*pieces, strict=True):
        bits = wide.to(device).view(torch.int32) + noise[: len(wide)]
        narrow.copy_(bits.bitwise_and_(~mask).view(torch.float32))
    return rounded


@lru_cache(maxsize=4)
def _draw_noise(device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1 << 16, (_NOISE_LENGTH,), generator=generator, dtype=torch.int32).to(device)
