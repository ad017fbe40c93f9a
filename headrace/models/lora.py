"""Adds a LoRA adapter to a model, and merges it back in."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from headrace.errors import JobError
from headrace.models.placement import spill
from headrace.models.precision import PRECISIONS
from headrace.models.quantization import import_bitsandbytes
from headrace.settings.base import suggest
from headrace.settings.job import Lora

log = logging.getLogger(__name__)

_MAX_ROUNDING_ERROR = 0.1
"""The largest norm of the rounding error, over that of the update, for a model to be saved in half
precision."""


def apply_lora(model: Any, lora: Lora | None) -> Any:
    """Add LoRA layers to `model` in place and freeze its other weights. Do nothing if `lora` is None.

    Return the `peft` wrapper, or `model` itself without LoRA. The result is only for `merge_lora`: run the
    forward pass on `model`.
    """
    if lora is None:
        return model
    import_bitsandbytes()
    import peft

    # `peft` ignores a misspelled target as long as another one matches, so each is checked here.
    module_names = [name for name, _ in model.named_modules()]
    for target in lora.modules or []:
        if not any(name == target or name.endswith(f".{target}") for name in module_names):
            hint = suggest(target, (name.rpartition(".")[2] for name in module_names if name))
            raise JobError(f"train.lora.modules: the model has no module '{target}'. {hint}")
    # Llama 4's router is a linear layer that returns a pair, which an adapter cannot add to.
    linears = (pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.Linear))
    routers = [name for name, module in linears if hasattr(module, "top_k")]
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=lora.modules or "all-linear",
        exclude_modules=routers or None,
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise JobError(f"train.lora: {str(error).splitlines()[0]}") from None


def merge_lora(peft_model: Any, folder: Path, *, may_round: bool) -> None:
    """Save the adapter to `folder/adapter`, and then merge it into the base weights, in fp32.

    `peft_model` is what `apply_lora` returned. Afterwards the base model saves like any other. With
    `may_round`, its weights keep their precision unless that would lose a material share of the update. Only
    one matrix is in memory at a time. A model without an adapter is left as it is.
    """
    if not hasattr(peft_model, "merge_and_unload"):
        return
    from peft.tuners.lora import LoraLayer

    peft_model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    dtypes: dict[torch.nn.Parameter, torch.dtype] = {}  # those that the merged weights had
    squared_update = squared_error = 0.0
    for layer in [module for module in peft_model.modules() if isinstance(module, LoraLayer)]:
        # An adapter on the experts of a mixture wraps a parameter, and not a module.
        weight: Any = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
        before, dtype = weight.data, dtypes.setdefault(weight, weight.dtype)
        weight.data = before.to(torch.float32, copy=True)
        layer.merge()
        squared_update += float((weight.data - before).square_().sum())
        squared_error += float((weight.data - weight.data.to(dtype)).square_().sum())
        weight.data = spill(weight.data, folder)
    model = peft_model.unload()

    error = math.sqrt(squared_error / squared_update) if squared_update else 0.0
    is_rounded = may_round and error <= _MAX_ROUNDING_ERROR
    if may_round and not is_rounded:
        half = PRECISIONS[min(dtypes.values(), key=lambda dtype: dtype.itemsize)]
        log.warning(
            f"The model is saved in fp32, since rounding it to {half} loses {error:.0%} of what LoRA has "
            f"changed. Loading it in {half} elsewhere loses as much: serve it in fp32, "
            "or as the base model with the adapter in its folder."
        )
    for weight in model.parameters():
        dtype = dtypes.get(weight, weight.dtype) if is_rounded else torch.float32
        if weight.dtype != dtype:
            weight.data = spill(weight.data.to(dtype), folder)
