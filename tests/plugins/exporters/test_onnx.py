"""The `onnx` exporter, with the real onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from headrace.errors import JobError
from headrace.manifest import read_manifest
from headrace.models import Model
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.onnx.check import check_onnx
from tests.plugins.retrieval.data import pairs


@pytest.mark.parametrize("whiten", [False, True])
def test_a_client_gets_the_trained_models_vectors_and_a_broken_file_is_caught(search, whiten):
    keys = {"seq_len": 24, "pooling": "cls", "query_instruction": "Find: ", "export": ["onnx"]}
    train = {"steps": 2, "lr": 0.01, "whiten": whiten}
    report = search.job(pairs(30), name=f"onnx-{whiten}", holdout=0.3, train=train, **keys).report("run")
    (export,) = report["exports"]
    assert (export["error"], export["agreement"]) == (None, pytest.approx(1))

    file, texts = Path(export["path"]), ["A river.", "Stone " * 99, "Émile's piano"]
    prompt = json.loads(file.with_name("embedder.json").read_text())["prompts"]["query"]
    tokenizer = Tokenizer.from_file(str(file.with_name("tokenizer.json")))
    encoded = tokenizer.encode_batch([prompt + text for text in texts])
    inputs = {
        "input_ids": [each.ids for each in encoded],
        "attention_mask": [e.attention_mask for e in encoded],
    }
    (vectors,) = onnxruntime.InferenceSession(file).run(None, inputs)
    assert prompt == "Find: "
    assert np.abs(vectors - SentenceTransformer(report["model"]).encode_query(texts)).max() < 1e-4

    def check():
        held_out = HeldOut(*read_manifest(report["manifest"]), [], None, "cpu")
        check_onnx(file, Model("", Path(report["model"]), None), held_out, 1e-4)

    graph = onnx.load(file)
    matrix = next(each for each in graph.graph.initializer if list(each.dims) == [16, 32])
    matrix.raw_data = onnx.numpy_helper.to_array(matrix)[::-1].tobytes()
    onnx.save(graph, file)
    with pytest.raises(JobError, match="differ by up to"):
        check()
    tokenizer.enable_truncation(4)
    tokenizer.save(str(file.with_name("tokenizer.json")))
    with pytest.raises(JobError, match="other tokens"):
        check()
