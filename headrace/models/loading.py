"""Builds a `transformers` model as a job asks: pretrained or random, whole or with LoRA."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

from headrace.errors import JobError
from headrace.models.precision import pick_device, uses_bf16
from headrace.models.resolve import Model
from headrace.settings.job import Lora


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model for training or evaluation."""

    device: torch.device
    init: Literal["pretrained", "random"]
    lora: Lora | None
    activation_checkpointing: bool


def build_model(loader: Any, source: Model, options: LoadOptions, *, trust_remote_code: bool = False) -> Any:
    """`loader` is a class such as `AutoModelForCausalLM`."""
    transformers.utils.logging.disable_progress_bar()
    dtype = torch.bfloat16 if options.lora and uses_bf16(options.device) else torch.float32
    arguments = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    try:
        if options.init == "random":
            config = transformers.AutoConfig.from_pretrained(
                source.folder, trust_remote_code=trust_remote_code
            )
            model = loader.from_config(config, **arguments)
        else:
            model = loader.from_pretrained(source.location, revision=source.revision, **arguments)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and source.revision and "does not appear to have" not in cause:
            raise  # the hub may answer next time
        raise JobError(f"model: cannot load {source.name}: {cause}") from None
    enable_activation_checkpointing(model, options)
    return model


def enable_activation_checkpointing(model: Any, options: LoadOptions) -> None:
    if options.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise JobError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
        model.activation_checkpointing_enable({"use_reentrant": False})


def load_model(loader: Any, model: Model) -> Any:
    """A model as it is, on the best device."""
    transformers.utils.logging.disable_progress_bar()
    device = pick_device("auto")
    try:
        loaded = loader.from_pretrained(model.location, revision=model.revision, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot load {model.name}: {str(error).strip().splitlines()[0]}") from None
    return loaded.to(device).eval()
