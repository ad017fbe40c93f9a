"""The arithmetic that a training step cannot do without, and the rate at which a device can multiply."""

import time
from typing import Any

import torch

from headrace.models.products import multiply


def measure_rate(device: str, dtype: torch.dtype) -> float:
    """Return the operations a second of large matrix products, by the fastest library that torch has here."""
    size = 8192 if device == "cuda" else 1536
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    rates = []
    for product in (torch.nn.functional.linear, multiply):
        product(left, right)[0, 0].item()
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < 0.7:
            for _ in range(4):
                result = product(left, right)
            count, _ = count + 4, result[0, 0].item()
        rates.append(count * 2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def count_operations(
    config: Any, tokens: float, targets: float, sample_tokens: float, *, is_frozen: bool
) -> float:
    """Count the products of a Llama for these computed tokens and logits, forward and backward.

    Recomputation, padding and adapters are not counted, and frozen weights need no gradient.
    """
    hidden, layers = config.hidden_size, config.num_hidden_layers
    key_width = hidden // config.num_attention_heads * config.num_key_value_heads
    layer_weights = hidden * (2 * hidden + 2 * key_width + 3 * config.intermediate_size)
    products = tokens * layers * layer_weights + targets * hidden * config.vocab_size
    return (4 if is_frozen else 6) * products + 6 * tokens * layers * hidden * sample_tokens
