"""Records what this version promises: its interface, and a store with a job of each kind.

python -m tests.releases.record
"""

import json
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import headrace
from tests import tiny
from tests.engine.test_kinds import RECORDS
from tests.releases.interface import facts
from tests.support import Project
from tests.training.test_runs import interrupt, uninterrupted

TRAIN = {"steps": 4, "rows_per_step": 2, "lr": 0.01, "checkpoint_every": 2, "device": "cpu"}
OWN_KEYS = {"music": {"decoder": {"layers": 1, "width": 8, "heads": 2, "dropout": 0}}}


def tensors(manifest):
    """Those of the batches of an epoch."""
    return {
        f"{batch['step']} {key}": value.clone()
        for batch in headrace.load(manifest, rows_per_step=4, epochs=1)
        for key, value in batch.items()
        if isinstance(value, torch.Tensor)
    }


def save_model(kind, folder):
    tokenizer = tiny.small_tokenizer()
    tokenizer.pad_token = tokenizer.bos_token
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    if kind == "retrieval":
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(
            **sizes, **dropout, initializer_range=0.2, intermediate_size=8, max_position_embeddings=96
        )
        transformers.BertModel(config).save_pretrained(folder)
    elif kind == "music":
        config = transformers.T5Config(
            vocab_size=len(tokenizer), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
        )
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    else:
        tiny.save_model(folder, tokenizer=tokenizer, **sizes)
    tokenizer.save_pretrained(folder)


def record_job(kind, folder):
    """Leaves a finished run, and one with another seed that was stopped after its first checkpoint."""
    save_model(kind, folder / "model")
    job = Project(folder, folder / "store", "model", kind)
    keys = {"seq_len": 96, "holdout": 0.2, "train": TRAIN | OWN_KEYS.get(kind, {})}
    finished = job.job(RECORDS[kind], **keys).report("run")
    with pytest.MonkeyPatch.context() as patch:
        interrupt(job.job(seed=1, **keys), patch, 3)
    resumed = uninterrupted(job)
    shutil.rmtree(folder / "other")
    loader = headrace.load(finished["manifest"], rows_per_step=4, epochs=1)
    loader.seek(1)
    save_file(tensors(finished["manifest"]), folder / "batches.safetensors")
    expected = {
        "manifest": str(Path(finished["manifest"]).relative_to(folder)),
        "loader": loader.state_dict(),
        "finished": finished["metrics"]["after"],
        "resumed": resumed["metrics"]["after"],
    }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    release = Path(__file__).parent / version("headrace")
    release.mkdir()
    (release / "interface.txt").write_text("".join(f"{fact}\n" for fact in facts()))
    for kind in RECORDS:
        with tempfile.TemporaryDirectory() as folder, tarfile.open(release / f"{kind}.tar.xz", "w:xz") as tar:
            record_job(kind, Path(folder))
            tar.add(folder, ".")
