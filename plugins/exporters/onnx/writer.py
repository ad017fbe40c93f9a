"""Writes an embedder as one ONNX graph from token ids to final vectors, with its tokenizer set up."""

import warnings
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.loading import LoadOptions
from headrace.models.saving import write_json
from headrace.plugin.exporter import HeldOut
from headrace.plugins.retrieval.embedder import load_network
from headrace.plugins.retrieval.tokenizer import read_input_config

FORMAT = 1
INPUTS = ("input_ids", "attention_mask")
OUTPUT = "sentence_embedding"

_MAX_SINGLE_FILE_BYTES = 1 << 30
"""A protocol buffer holds 2 GiB, so larger weights go into a file beside it."""


class _Graph(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.network({"input_ids": input_ids, "attention_mask": attention_mask})[OUTPUT]


def load_embedder(model: Model, held_out: HeldOut) -> Any:
    """Load a trained model as a `SentenceTransformer`, in fp32 on the CPU."""
    recipe = held_out.manifest.recipes[held_out.manifest.kind]
    return load_network(model, LoadOptions(torch.device("cpu"), torch.float32), recipe["trust_remote_code"])


def write_onnx(model: Model, held_out: HeldOut, file: Path) -> None:
    """Write the graph, and beside it tokenizer.json and embedder.json."""
    network = load_embedder(model, held_out)
    ids = torch.ones(2, 5, dtype=torch.int64)
    mask = torch.tensor([[1] * 5, [1] * 3 + [0] * 2])  # with padding, or the mask would be left out
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Graph(network).eval(),
                (ids, mask),
                file,
                input_names=INPUTS,
                output_names=[OUTPUT],
                dynamic_shapes=[{0: "batch", 1: "tokens"}] * len(INPUTS),
                external_data=sum(weight.nbytes for weight in network.parameters()) > _MAX_SINGLE_FILE_BYTES,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise JobError(f"torch cannot write this model as ONNX: {cause}") from None

    tokenizer = Tokenizer.from_str(network.tokenizer.backend_tokenizer.to_str())
    pad_id = network.tokenizer.pad_token_id or 0
    tokenizer.enable_truncation(network.max_seq_length)
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))
    tokenizer.save(str(file.with_name("tokenizer.json")))
    description = {
        "format": FORMAT,
        "prompts": read_input_config(model).prompts,
        "dimension": network.get_embedding_dimension(),
        "similarity": network.similarity_fn_name,
    }
    write_json(file.with_name("embedder.json"), description)
