"""Builds a `transformers` model as a job asks: pretrained or random, whole or with LoRA."""

import logging
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers

from headrace.errors import JobError
from headrace.models.resolve import Model
from headrace.plugin.learner import Setup
from headrace.settings.base import suggest

log = logging.getLogger(__name__)


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise JobError("train.device: torch sees no CUDA device here.")
    if name != "cpu" and 0 < torch.cuda.device_count() <= int(os.environ.get("LOCAL_RANK", 0)):
        raise JobError(f"train.devices: this machine has only {torch.cuda.device_count()} CUDA devices.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Trained weights stay in fp32, since bf16 would round small updates away."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device))


def build_model(loader: Any, setup: Setup, *, trust_remote_code: bool = False) -> Any:
    """`loader` is a class such as `AutoModelForCausalLM`."""
    source, training = setup.model, setup.training
    transformers.utils.logging.disable_progress_bar()
    dtype = torch.bfloat16 if training.lora and uses_bf16(setup.device) else torch.float32
    options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    try:
        if training.init == "random":
            config = transformers.AutoConfig.from_pretrained(
                source.folder, trust_remote_code=trust_remote_code
            )
            model = loader.from_config(config, **options)
        else:
            model = loader.from_pretrained(source.location, revision=source.revision, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and source.revision and "does not appear to have" not in cause:
            raise  # the hub may answer next time
        raise JobError(f"model: cannot load {source.name}: {cause}") from None
    enable_activation_checkpointing(model, setup)
    return model


def enable_activation_checkpointing(model: Any, setup: Setup) -> None:
    if setup.execution.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise JobError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
        model.activation_checkpointing_enable({"use_reentrant": False})


def apply_lora(model: Any, setup: Setup) -> Any:
    """Adapts `model` in place. The result is for `merge_lora`; call `model` itself."""
    lora = setup.training.lora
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


def load_model(loader: Any, model: Model) -> Any:
    """A model as it is, on the best device."""
    transformers.utils.logging.disable_progress_bar()
    device = pick_device("auto")
    try:
        loaded = loader.from_pretrained(model.location, revision=model.revision, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot load {model.name}: {str(error).strip().splitlines()[0]}") from None
    return loaded.to(device).eval()
