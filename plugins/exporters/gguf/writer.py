"""Writes a saved model as a GGUF file, one tensor at a time, in the precision that it was saved in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, LlamaFileType
from safetensors.torch import load_file

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugins.exporters.gguf.architecture import (
    ARCHITECTURES,
    add_hyperparameters,
    compute_rope_factors,
    find_head_size,
    read_config,
)
from headrace.plugins.exporters.gguf.vocabulary import add_vocabulary, load_tokenizer

_TYPES = {
    torch.float32: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    torch.float16: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


def write_gguf(model: Model, stops: Sequence[str], file: Path) -> None:
    """Write the weights, the vocabulary, the chat template and the tokens that end a reply."""
    config = read_config(model)
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[architecture])
    add_hyperparameters(writer, config)
    add_vocabulary(writer, load_tokenizer(model), config.vocab_size, stops)
    tensors = _map_tensors(model, config)
    writer.add_file_type(_TYPES[tensors["token_embd.weight"].dtype][1])
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), tensor.nbytes, _TYPES[tensor.dtype][0])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("attn_q", "attn_k"):
                tensor = interleave_halves(tensor, find_head_size(config))
            writer.write_tensor_data(tensor.view(torch.uint8).numpy())
    finally:
        writer.close()


def interleave_halves(weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """Reorder each head's rows. In a Llama, llama.cpp rotates neighbours, and `transformers` the halves."""
    return torch.unflatten(weight, 0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)


def _map_tensors(model: Model, config: Any) -> dict[str, torch.Tensor]:
    """Return the weights by llama.cpp's names. Matrices are mapped from their files, and vectors are fp32."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    tensors = {}
    for path in sorted(model.folder.glob("model*.safetensors")):
        for key, tensor in load_file(path).items():
            if (name := names.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
                raise JobError(f"llama.cpp has no place for the weight {key}.")
            tensors[name] = tensor if tensor.ndim > 1 else tensor.float()
    if (factors := compute_rope_factors(config)) is not None:
        tensors["rope_freqs.weight"] = factors.float()
    return tensors
