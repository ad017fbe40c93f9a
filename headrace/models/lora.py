"""Adds a LoRA adapter to a model, and merges it back in."""

from pathlib import Path
from typing import Any

import transformers

from headrace.errors import JobError
from headrace.settings.base import suggest
from headrace.settings.job import Lora


def apply_lora(model: Any, lora: Lora | None) -> Any:
    """Add LoRA layers to `model` in place and freeze its other weights. Do nothing if `lora` is None.

    Return the `peft` wrapper, or `model` itself without LoRA. The result is only for `merge_lora`: run the
    forward pass on `model`.
    """
    if lora is None:
        return model
    import peft

    # `peft` ignores a misspelled target as long as another one matches, so each is checked here.
    module_names = [name for name, _ in model.named_modules()]
    for target in lora.modules or []:
        if not any(name == target or name.endswith(f".{target}") for name in module_names):
            hint = suggest(target, (name.rpartition(".")[2] for name in module_names if name))
            raise JobError(f"train.lora.modules: the model has no module '{target}'. {hint}")
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=lora.modules or "all-linear",
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise JobError(f"train.lora: {str(error).splitlines()[0]}") from None


def merge_lora(peft_model: Any, folder: Path) -> None:
    """Save the adapter to `folder/adapter`, and then merge it into the base weights in place.

    `peft_model` is what `apply_lora` returned. Afterwards the base model saves like any other. A model
    without an adapter is left as it is.
    """
    if hasattr(peft_model, "merge_and_unload"):
        peft_model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        peft_model.merge_and_unload()
