"""Loads `transformers` models, for training or for inference."""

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
    """The device that the model will run on, which decides whether bf16 is available."""
    init: Literal["pretrained", "random"]
    """Whether to load the stored weights, or to initialize new ones from the configuration."""
    lora: Lora | None
    """The adapter that the caller will add, if any. The base weights are then frozen, and may be bf16."""
    activation_checkpointing: bool
    """Whether to recompute activations in the backward pass, to save memory."""


def build_model(
    model_class: Any, source: Model, options: LoadOptions, *, trust_remote_code: bool = False
) -> Any:
    """Load `source` for training or evaluation, with a `model_class` such as `AutoModelForCausalLM`.

    The caller moves the model to its device, and adds any LoRA adapter. The weights are fp32, unless LoRA
    will freeze them and the device supports bf16. A failure that a retry cannot fix raises `JobError`.
    """
    transformers.utils.logging.disable_progress_bar()
    dtype = torch.bfloat16 if options.lora and uses_bf16(options.device) else torch.float32
    kwargs = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    try:
        if options.init == "random":
            config = transformers.AutoConfig.from_pretrained(
                source.folder, trust_remote_code=trust_remote_code
            )
            model = model_class.from_config(config, **kwargs)
        else:
            model = model_class.from_pretrained(source.location, revision=source.revision, **kwargs)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and source.revision and "does not appear to have" not in cause:
            raise  # the hub may be unreachable for now, so let the task retry
        raise JobError(f"model: cannot load {source.name}: {cause}") from None
    enable_activation_checkpointing(model, options)
    return model


def enable_activation_checkpointing(model: Any, options: LoadOptions) -> None:
    """Turn on activation checkpointing if `options` asks for it. Raise `JobError` if the model has none."""
    if not options.activation_checkpointing:
        return
    if not model.supports_gradient_checkpointing:
        raise JobError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
    model.activation_checkpointing_enable({"use_reentrant": False})


def load_model(model_class: Any, model: Model) -> Any:
    """Load a model for inference: in fp32 and eval mode, on a CUDA device if there is one."""
    transformers.utils.logging.disable_progress_bar()
    device = pick_device("auto")
    try:
        module = model_class.from_pretrained(model.location, revision=model.revision, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot load {model.name}: {str(error).strip().splitlines()[0]}") from None
    return module.to(device).eval()
