"""Checks an ONNX embedder in `onnxruntime`, using only the files that a client gets."""

import json
import logging
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.onnx.embedder import INPUTS, OUTPUT, load_embedder
from headrace.plugins.retrieval.passage_index import PassageIndex
from headrace.plugins.retrieval.rows import read_rows
from headrace.plugins.retrieval.tokenizer import Role

log = logging.getLogger(__name__)

MAX_TEXTS = 32

BATCH_SIZE = 7


def check_onnx(file: Path, model: Model, held_out: HeldOut, tolerance: float) -> float:
    """Return the lowest cosine between a held-out text's two vectors.

    Raise `JobError` if a text has other tokens, or if `compare_outputs` does.
    """
    network, tokenizer = (
        load_embedder(model, held_out),
        Tokenizer.from_file(str(file.with_name("tokenizer.json"))),
    )
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    prompts = json.loads(file.with_name("embedder.json").read_bytes())["prompts"]
    expected_batches, actual_batches = [], []
    for role, texts in read_texts(held_out).items():
        for start in range(0, len(texts), BATCH_SIZE):
            batch = texts[start : start + BATCH_SIZE]
            encodings = tokenizer.encode_batch([prompts[role] + text for text in batch])
            ids, mask = np.array(
                [[e.ids for e in encodings], [e.attention_mask for e in encodings]], np.int64
            )
            features = network.preprocess(batch, prompt=prompts[role] or None)
            if not np.array_equal(ids[mask > 0], features["input_ids"][features["attention_mask"] > 0]):
                raise JobError(
                    f"tokenizer.json gives a held-out {role} other tokens than the trained model has."
                )
            encode = network.encode_query if role == "query" else network.encode_document
            expected_batches.append(encode(batch, show_progress_bar=False))
            actual_batches.append(session.run([OUTPUT], dict(zip(INPUTS, (ids, mask), strict=True)))[0])
    compare_outputs(expected_batches, actual_batches, tolerance, "vectors")
    expected, actual = (np.concatenate(each, dtype=np.float64) for each in (expected_batches, actual_batches))
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return float(((actual * expected).sum(axis=1) / lengths).min().clip(max=1))


def compare_outputs(
    expected_batches: list[Any], actual_batches: list[Any], tolerance: float, noun: str
) -> None:
    """Raise `JobError` if a number differs by more than `tolerance`, or that share of a row longer than 1."""
    if not expected_batches:
        raise JobError("no query is held out to check it on. Raise `holdout`, or add a `role: eval` source.")
    expected, actual = (np.concatenate(each, dtype=np.float64) for each in (expected_batches, actual_batches))
    lengths = np.linalg.norm(expected, axis=1)
    difference = float((np.abs(actual - expected).max(axis=1) / np.maximum(lengths, 1)).max())
    summary = f"onnxruntime's {noun} of {len(expected)} held-out texts differ by up to {difference:.1e}"
    if not difference <= tolerance:
        raise JobError(f"{summary} from the trained model's, and `tolerance` is {tolerance:g}.")
    log.info("%s.", summary)


def read_texts(held_out: HeldOut) -> dict[Role, list[str]]:
    """Return the first held-out queries of each source, and a relevant passage for each."""
    texts: dict[Role, list[str]] = {"query": [], "passage": []}
    for source in (source for source in held_out.manifest.sources if source.held_out):
        passages = PassageIndex(held_out.store, source.tables)
        for row in islice(
            (row for row in read_rows(held_out.store, source.held_out) if row.query), MAX_TEXTS
        ):
            texts["query"].append(row.query)
            texts["passage"] += [text.content for text in passages.get(row.positives[:1], row.passage_frame)]
    return texts
