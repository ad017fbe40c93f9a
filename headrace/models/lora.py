"""Adds a LoRA adapter to a model, and merges it back in."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from headrace.errors import JobError
from headrace.models.placement import spill
from headrace.models.quantization import import_bitsandbytes
from headrace.settings.base import suggest
from headrace.settings.job import Lora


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


def merge_lora(peft_model: Any, folder: Path, on_merge: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Save the adapter to `folder/adapter`, and then merge it into the base weights, in fp32.

    `peft_model` is what `apply_lora` returned. Afterwards the base model saves like any other. `on_merge`
    gets each matrix before and after. Only one is in memory at a time.
    """
    from peft.tuners.lora import LoraLayer

    peft_model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    for layer in [module for module in peft_model.modules() if isinstance(module, LoraLayer)]:
        # An adapter on the experts of a mixture wraps a parameter, and not a module.
        weight: Any = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
        before = weight.data
        weight.data = before.to(torch.float32, copy=True)
        layer.merge()
        on_merge(before, weight.data)
        weight.data = spill(weight.data, folder)
    peft_model.unload()
