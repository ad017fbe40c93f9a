"""Cancels the part of the quantization error that an adapter would otherwise learn to cancel.

The adapter is merged into the original weights, where whatever it has learnt about the error does harm. Most
of a layer's input lies in a few directions, which hardly depend on the text. So each 4-bit layer gets a
frozen term of low rank that makes it exact in those directions.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from headrace.models.quantization import import_bitsandbytes

RANK = 16

CALIBRATION_TEXT = """\
A question for you: the library opens at 9:30, lends each reader up to 12 books, and charges $0.25 a day for \
any that are late. If Maria returns 4 books 6 days late, how much does she owe?
She owes 4 * 6 * 0.25 = 6 dollars. Would you like me to explain any of the steps?

Rivers carry sand from the mountains to the sea. Where the current slows, the heavier grains settle first, \
and over the centuries they build a delta. Farmers have always prized such land, although it floods. "We \
didn't choose this place," one of them said in 1987. "It chose us!"

def count_words(path):
    with open(path) as file:
        return {"words": len(file.read().split()), "ok": True}

I'm sorry that your order hasn't arrived. Please send me its number, and I will find out what went wrong. \
Here is what you can do in the meantime:
1. Check the address in your account.
2. Ask whether a neighbour has taken the parcel.
"""
"""Model-written, in the styles that training data most often has."""


@torch.no_grad()
def correct_quantization(model: nn.Module, original: nn.Module, ids: Tensor) -> None:
    """Add the term to each 4-bit layer that the tokens `ids` pass through. `original` may be on the CPU."""
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, import_bitsandbytes().nn.Linear4bit):
                fit = partial(_fit_term, original.get_submodule(name))
                hooks.enter_context(module.register_forward_pre_hook(fit))
                module.register_forward_hook(_add_term)
        model(input_ids=ids[None], use_cache=False)


def _fit_term(original: Any, layer: Any, inputs: tuple[Tensor, ...]) -> None:
    """Set the layer's `correction_down`, `[RANK, inputs]`, and `correction_up`, `[outputs, RANK]`."""
    samples = inputs[0].flatten(0, -2).float()
    principal = torch.linalg.eigh(samples.double() @ samples.double().T).eigenvectors[:, -RANK:]
    down = torch.linalg.qr(samples.T @ principal.float()).Q.T
    weight = original.weight if isinstance(original, nn.Linear) else original.weight.T
    dequantize = import_bitsandbytes().functional.dequantize_4bit
    error = weight.to(down.device).float() - dequantize(layer.weight.data, layer.weight.quant_state)
    for name, factor in (("correction_down", down), ("correction_up", error @ down.T)):
        layer.register_buffer(name, factor.contiguous(), persistent=False)


def _add_term(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not hasattr(layer, "correction_down"):  # text does not reach a vision tower
        return output
    down, up = (factor.to(output.dtype) for factor in (layer.correction_down, layer.correction_up))
    return output + linear(linear(inputs[0].to(output.dtype), down), up)
