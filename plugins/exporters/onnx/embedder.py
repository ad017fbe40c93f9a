"""Writes an embedder as one ONNX graph from token ids to final vectors, with its tokenizer set up."""

from pathlib import Path
from typing import Any

import torch

from headrace.models import Model
from headrace.models.loading import LoadOptions
from headrace.models.saving import write_json
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.onnx.graph import write_graph, write_tokenizer
from headrace.plugins.retrieval.embedder import load_network
from headrace.plugins.retrieval.tokenizer import read_input_config

FORMAT = 1
INPUTS = ("input_ids", "attention_mask")
OUTPUT = "sentence_embedding"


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
    write_graph(_Graph(network), dict(zip(INPUTS, (ids, mask), strict=True)), OUTPUT, file)
    write_tokenizer(network.tokenizer, network.max_seq_length, file)
    description = {
        "format": FORMAT,
        "prompts": read_input_config(model).prompts,
        "dimension": network.get_embedding_dimension(),
        "similarity": network.similarity_fn_name,
    }
    write_json(file.with_name("embedder.json"), description)
