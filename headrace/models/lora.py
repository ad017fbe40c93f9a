"""Adds a LoRA adapter to a model, and merges it back in."""

from pathlib import Path
from typing import Any

import transformers

from headrace.errors import JobError
from headrace.settings.base import suggest
from headrace.settings.job import Lora


def apply_lora(model: Any, lora: Lora | None) -> Any:
    """Adapts `model` in place. The result is for `merge_lora`; call `model` itself."""
    if lora is None:
        return model
    import peft

    names = [name for name, _ in model.named_modules()]
    for wanted in lora.modules or []:  # `peft` is content if any one of them exists
        if not any(name == wanted or name.endswith(f".{wanted}") for name in names):
            hint = suggest(wanted, (name.rpartition(".")[2] for name in names if name))
            raise JobError(f"train.lora.modules: the model has no module '{wanted}'. {hint}")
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


def merge_lora(adapted: Any, folder: Path) -> None:
    """Merges in place, so that the model saves like any other. The adapter alone goes in `adapter/`."""
    if hasattr(adapted, "merge_and_unload"):
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
        adapted.merge_and_unload()
