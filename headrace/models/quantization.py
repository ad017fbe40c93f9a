"""Quantized weights: those that `train.quantize` makes with `bitsandbytes`, and those of a checkpoint."""

import logging
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from headrace.errors import JobError
from headrace.models.resolve import Model
from headrace.settings.job import Training

# The formats that `transformers` turns back into ordinary weights as it loads them.
_EXPANDING_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def check_quantization(model: Model, training: Training) -> None:
    """Raise `JobError` unless the model's format and the installed packages allow this training."""
    if training.quantize:
        _require_bitsandbytes("train.quantize")
    if training.optimizer == "adamw_8bit":
        _require_bitsandbytes("train.optimizer")
    if training.init == "pretrained" and is_stored_in_4_bits(model) and not training.lora:
        raise JobError(
            f"model: {model.name} is quantized, so its weights cannot be trained. "
            "Add `train.lora: {}`, or name the model that it was made from."
        )


def is_stored_in_4_bits(model: Model) -> bool:
    """Return whether `bitsandbytes` has quantized the model. Raise `JobError` for a format not supported."""
    stored = model.config.get("quantization_config")
    if not stored or stored.get("quant_method") in _EXPANDING_CONFIGS:
        return False
    if not stored.get("load_in_4bit"):
        method = "bitsandbytes in 8 bits" if stored.get("load_in_8bit") else stored.get("quant_method")
        raise JobError(
            f"model: {model.name} is quantized by {method}, and an adapter cannot be merged into that. "
            "Name the model that it was made from, with `train.quantize: nf4` to save memory."
        )
    return True


def quantization_arguments(model: Model, *, to_nf4: bool) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that deal with quantization."""
    import transformers

    if is_stored_in_4_bits(model):
        _require_bitsandbytes(f"model: {model.name} is quantized, which")
        import_bitsandbytes()
        return {}
    if method := (model.config.get("quantization_config") or {}).get("quant_method"):
        if to_nf4:
            raise JobError(f"train.quantize: {model.name} is stored in {method}, so it cannot become nf4.")
        return {"quantization_config": getattr(transformers, _EXPANDING_CONFIGS[method])(dequantize=True)}
    if not to_nf4:
        return {}
    import_bitsandbytes()
    options: dict[str, Any] = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    if kept := list_unquantized(model.config):
        options["llm_int8_skip_modules"] = ["lm_head", *kept]
    return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **options)}


def list_unquantized(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the layers' matrices that `train.quantize` leaves as they are.

    Under grouped-query attention, those for keys and values are a few percent of the weights. In SmolLM2 they
    cause a third of the error.
    """
    text = config.get("text_config") or config
    heads = text.get("num_attention_heads") or 0
    return ("k_proj", "v_proj") if (text.get("num_key_value_heads") or heads) < heads else ()


def keep_trainable(model: Any) -> None:
    """Make the 4-bit layers compute in the precision of their input, and keep their backward pass.

    On a processor with bf16 instructions, such a layer repacks its weights in its first pass in eval mode,
    and cannot be trained through afterwards.
    """
    for module in model.modules():
        if isinstance(module, import_bitsandbytes().nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype, module.compute_type_is_set = None, True


def import_bitsandbytes() -> Any:
    """Return the module, or None if it is not installed. Call this before a library that may import it.

    On some processors its import downloads a kernel from the hub and runs it, unless `kernels` is hidden.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return sys.modules.get("bitsandbytes")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns of the lack
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})


def _require_bitsandbytes(subject: str) -> None:
    if not find_spec("bitsandbytes"):
        raise JobError(f"{subject} needs bitsandbytes. Install Headrace with its `quantize` extra.")
