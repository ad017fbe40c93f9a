"""Writes a reranker as an ONNX graph from a pair's token ids to its score, and checks it in `onnxruntime`."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from tokenizers import Tokenizer

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.loading import LoadOptions
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.onnx.check import BATCH_SIZE, compare_outputs, read_texts
from headrace.plugins.exporters.onnx.graph import write_graph, write_tokenizer
from headrace.plugins.reranking.model import Reranker

OUTPUT = "logits"

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class _Graph(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> Any:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.network(input_ids=input_ids, attention_mask=attention_mask, **segments).logits


def write_reranker(model: Model, held_out: HeldOut, file: Path) -> None:
    """Write the graph, and beside it tokenizer.json."""
    reranker = _load(model, held_out)
    inputs = _tokenize(
        reranker, ["a", "a b c"], ["a", "a b c"]
    )  # with padding, or the mask would be left out
    write_graph(_Graph(reranker.network), inputs, OUTPUT, file)
    write_tokenizer(reranker.tokenizer, reranker.tokenizer.model_max_length, file)


def check_reranker(file: Path, model: Model, held_out: HeldOut, tolerance: float) -> float:
    """Score held-out queries with their own passages and with others', and compare as for an embedder."""
    reranker, texts = _load(model, held_out), read_texts(held_out)
    tokenizer = Tokenizer.from_file(str(file.with_name("tokenizer.json")))
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    passages = texts["passage"]
    pairs = [
        pair for order in (passages, passages[::-1]) for pair in zip(texts["query"], order, strict=False)
    ]
    expected, actual = [], []
    for start in range(0, len(pairs), BATCH_SIZE):
        batch = pairs[start : start + BATCH_SIZE]
        inputs, encodings = (
            _tokenize(reranker, *map(list, zip(*batch, strict=True))),
            tokenizer.encode_batch(batch),
        )
        own = {
            name: np.array([getattr(e, _ENCODING_FIELDS[name]) for e in encodings], np.int64)
            for name in inputs
        }
        if not all(np.array_equal(own[name], inputs[name]) for name in inputs):
            raise JobError("tokenizer.json gives a held-out pair other tokens than the trained model has.")
        expected.append(reranker.network(**inputs).logits.numpy())
        actual.append(session.run([OUTPUT], own)[0])
    compare_outputs(expected, actual, tolerance, "scores")
    ours, theirs = (np.concatenate(each, dtype=np.float64)[:, 0] for each in (expected, actual))
    return float(min(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs), 1))


def _load(model: Model, held_out: HeldOut) -> Reranker:
    recipe = held_out.manifest.recipes[held_out.manifest.kind]
    return Reranker(model, LoadOptions(torch.device("cpu"), torch.float32), recipe["trust_remote_code"])


def _tokenize(reranker: Reranker, queries: list[str], passages: list[str]) -> dict[str, torch.Tensor]:
    options = {"padding": True, "padding_side": "right", "truncation": True, "return_tensors": "pt"}
    inputs = reranker.tokenizer(queries, passages, **options)
    return {name: inputs[name] for name in _ENCODING_FIELDS if name in inputs}
