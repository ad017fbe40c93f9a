"""The architectures that can be written as GGUF, and their hyperparameters in llama.cpp's terms."""

from typing import Any

import gguf
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import JobError
from headrace.models import Model

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
"""By `model_type`."""


def read_config(model: Model) -> Any:
    """Return the model's configuration, or raise `JobError` if llama.cpp would compute something else."""
    model_type = model.config.get("model_type")
    if model_type not in ARCHITECTURES:
        raise JobError(
            f"it converts the model types {', '.join(ARCHITECTURES)}, and this one is {model_type}. "
            "Export with `copy`, and run llama.cpp's convert_hf_to_gguf.py on that."
        )
    config: Any = AutoConfig.from_pretrained(model.folder)
    rope_type, is_llama = config.rope_parameters["rope_type"], model_type in ("llama", "mistral")
    obstacles = {
        f"the RoPE type {rope_type}": rope_type not in ("default", "linear", "yarn", *["llama3"] * is_llama),
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "sliding-window attention": getattr(config, "use_sliding_window", False),
    }
    for obstacle in (name for name, is_present in obstacles.items() if is_present):
        raise JobError(f"it cannot convert a model with {obstacle}.")
    return config


def find_head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def add_hyperparameters(writer: gguf.GGUFWriter, config: Any) -> None:
    rope, head_size = config.rope_parameters, find_head_size(config)
    # llama.cpp has no window for these models, so it computes the same only within one.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    writer.add_context_length(min(config.max_position_embeddings, window))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def compute_rope_factors(config: Any) -> torch.Tensor | None:
    """Return what Llama 3 divides each RoPE frequency by, `[head size / 2]`, or None for other models."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    head_size = find_head_size(config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
    factors: torch.Tensor = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return factors
