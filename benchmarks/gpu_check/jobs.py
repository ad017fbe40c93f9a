"""The small jobs that the checks run."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.driving import EXAMPLES
from benchmarks.random_models import random_text, save_model, save_tokenizer
from headrace.flows.prepare import prepare_data
from headrace.training.builder import RunBuilder
from headrace.workspace import Workspace, open_workspace

Job = dict[str, Any]
Checks = Iterator[tuple[str, Callable[[], str]]]

_MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 48},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},  # so that rounding changes no route
}


class NotCheckedError(Exception):
    """This machine lacks what a check needs."""


def require(package: str) -> None:
    if not find_spec(package):
        raise NotCheckedError(f"it needs {package}")


def chats(folder: Path, architecture: str = "llama", *, has_prefix: bool = False, **train: Any) -> Job:
    """With `has_prefix`, the chats share a long system prompt, and so train as prefix trees."""
    if train.get("quantize") or train.get("optimizer"):
        require("bitsandbytes")
    system = [{"role": "system", "content": random_text(200, "system")}] * has_prefix
    with (path := folder / f"chats-{has_prefix}.jsonl").open("w") as file:
        for number in range(24):
            texts = {
                "user": f"{number} {random_text(9 * number, number)}",
                "assistant": f"x{random_text(90, -number)}x",
            }
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            file.write(json.dumps({"messages": system + messages}) + "\n")
    keys = {"kind": "chat", "model": _save_causal(folder, architecture), "sources": [path], "seq_len": 768}
    return keys | {"train": {"rows_per_step": 3, **train}}


def pairs(folder: Path, **train: Any) -> Job:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=272, initializer_range=0.1, **sizes, **dropout)
    source = {
        "path": EXAMPLES / "demo/miller.jsonl",
        "fields": {"query": "messages.0.content", "pos": "messages.1.content"},
    }
    model = _save(folder / "bert", transformers.BertModel, config)
    return {"kind": "retrieval", "model": model, "sources": [source], "train": train}


def tunes(folder: Path, **train: Any) -> Job:
    require("symusic")
    config = transformers.T5Config(
        vocab_size=272, d_model=64, d_ff=64, num_layers=1, num_heads=2, dropout_rate=0
    )
    model = _save(folder / "t5", transformers.T5ForConditionalGeneration, config)
    train["decoder"] = {"layers": 2, "width": 128, "heads": 2, "dropout": 0}
    return {
        "kind": "music",
        "model": model,
        "sources": [EXAMPLES / "small/scales.jsonl"],
        "seq_len": 128,
        "train": train,
    }


def open_job(folder: Path, job: Job, store: str = "store", **train: Any) -> AbstractContextManager[Workspace]:
    keys = {"holdout": 0, "dedup": "none"} | job | {"train": job["train"] | train}
    (folder / "job.yaml").write_text(json.dumps(keys, default=str))
    return open_workspace(folder / "job.yaml", folder / store, workers=1)


def build(folder: Path, job: Job, **train: Any) -> RunBuilder:
    with open_job(folder, job, **train) as workspace:
        manifest = prepare_data(workspace).manifest
        return RunBuilder(workspace, manifest, workspace.base_model, workspace.job.training)


@cache
def _save_causal(folder: Path, architecture: str) -> Path:
    return save_model(
        folder / architecture, "tiny", architecture, initializer_range=0.05, **_MODELS[architecture]
    )


def _save(folder: Path, architecture: type, config: Any) -> Path:
    torch.manual_seed(0)
    architecture(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder
