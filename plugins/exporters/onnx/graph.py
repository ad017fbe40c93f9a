"""Writes a module as an ONNX graph, and beside it the tokenizer that gives its inputs."""

import warnings
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from headrace.errors import JobError

_MAX_SINGLE_FILE_BYTES = 1 << 30
"""A protocol buffer holds 2 GiB, so larger weights go into a file beside it."""


def write_graph(module: torch.nn.Module, inputs: dict[str, torch.Tensor], output: str, file: Path) -> None:
    """Trace a module on inputs of the shape `[batch, tokens]`, which its `forward` takes in this order."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                file,
                input_names=list(inputs),
                output_names=[output],
                dynamic_shapes=[{0: "batch", 1: "tokens"}] * len(inputs),
                external_data=sum(weight.nbytes for weight in module.parameters()) > _MAX_SINGLE_FILE_BYTES,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise JobError(f"torch cannot write this model as ONNX: {cause}") from None


def write_tokenizer(original: Any, max_length: int, file: Path) -> None:
    """Write tokenizer.json beside the graph, with truncation and padding turned on."""
    tokenizer = Tokenizer.from_str(original.backend_tokenizer.to_str())
    pad_id = original.pad_token_id or 0
    tokenizer.enable_truncation(max_length)
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))
    tokenizer.save(str(file.with_name("tokenizer.json")))
