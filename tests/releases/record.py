"""Records what this version promises: its interface, a store with a job of each kind, and what it writes
to MongoDB and to an object store. Files that the release's folder already has are left as they are.

python -m tests.releases.record
"""

import json
import shutil
import tarfile
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from bson import json_util
from safetensors.torch import save_file

import headrace
from headrace.store import Store
from tests import tiny
from tests.mongod import Mongod
from tests.plugins.documents.pages import manual
from tests.plugins.rollouts.data import quiz, write
from tests.plugins.test_kinds import RECORDS
from tests.releases.interface import facts
from tests.rounds.test_sampling import SCORERS
from tests.s3 import S3
from tests.support import Project
from tests.training.runs import during_step, interrupt, uninterrupted

TRAIN = {"steps": 4, "rows_per_step": 2, "lr": 0.01, "checkpoint_every": 2, "device": "cpu"}
QUESTIONS = [{"query": f"Where is depot{n}?", "document": f"{n}.md"} for n in range(4)]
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
    if kind in ("retrieval", "reranking"):
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(
            **sizes, **dropout, initializer_range=0.2, intermediate_size=8, max_position_embeddings=256
        )
        config.num_labels = 1
        network = (
            transformers.BertForSequenceClassification if kind == "reranking" else transformers.BertModel
        )
        network(config).save_pretrained(folder)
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
    has_documents, records = kind == "documents", (RECORDS | {"documents": QUESTIONS})[kind]
    kind = "retrieval" if has_documents else kind
    save_model(kind, folder / "model")
    job = Project(folder, folder / "store", "model", kind)
    keys = {"seq_len": 96, "holdout": 0.2, "train": TRAIN | OWN_KEYS.get(kind, {})}
    if has_documents:
        for number in range(6):
            job.write(f"manuals/{number}.md", manual(number))
        sources = [{"path": "manuals", "use": "documents"}, {"path": "data.jsonl", "role": "eval"}]
        keys |= {"sources": sources, "seq_len": 256, "train": TRAIN | {"matryoshka": [4], "whiten": True}}
    if kind == "reranking":  # the whole window, so that both seeds have the same data
        keys["mine"] = {"ranks": [0, 3], "count": 3}
    if kind == "prompts":
        job.write("own.py", SCORERS)
        keys |= {"scorers": ["own:Letters"], "train": TRAIN | {"max_new_tokens": 3}}
    finished = job.job(records, **keys).report("run")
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


def dump(database):
    """Every document of a database, by collection."""
    return {name: list(database[name].find().sort("_id")) for name in database.list_collection_names()}


def record_mongodb(folder):
    """Leaves a run that was stopped in its second round, with acknowledged, leased and failed records."""
    save_model("rollouts", folder / "model")
    job = Project(folder, folder / "store", "model", "rollouts")
    source = {"path": "mongodb+env://ROLLOUTS", "round_size": 6, "rounds_ahead": 3, "follow": True}
    job.job(sources=[source], seq_len=48, train=TRAIN | {"steps": None, "checkpoint_every": 1})

    def stop():
        """Once all rounds are in the journal, the rest of the run does not depend on timing."""
        while len(list(job.store.glob("runs/*/rounds/0*.json"))) < 3:
            time.sleep(0.05)
        raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as data, Mongod(data) as mongod, pytest.MonkeyPatch.context() as patch:
        database = mongod.client.rollouts
        patch.setenv("ROLLOUTS", f"{mongod.uri}/rollouts")
        database.Record.update_one({"_id": write(database, quiz(9))[0]}, {"$set": {"traj": None}})
        database.DistributedCounter.insert_one({"name": "train-running", "n": 0})
        with pytest.MonkeyPatch.context() as stopping:
            during_step(stopping, 4, stop)
            assert job.cli("run").code == 130
        stopped, job.store = dump(database), shutil.copytree(job.store, folder / "other")
        steps = job.report("run")["steps"]
        expected = {"stopped": stopped, "resumed": dump(database), "steps": steps}
    shutil.rmtree(job.store)
    (folder / "expected.json").write_text(json_util.dumps(expected))


def record_object_store(folder):
    """Copies a bucket that has a current model, a stopped run's checkpoint and a command's lease."""
    save_model("chat", folder / "model")
    job = Project(folder, "s3://bucket/store", "model")
    keys = {"seq_len": 96, "holdout": 0.2, "train": TRAIN}
    with tempfile.TemporaryDirectory() as data, S3(Path(data)) as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in (s3.environment | {"HEADRACE_CACHE": f"{data}/cache"}).items():
            patch.setenv(name, value)
        finished = job.job(RECORDS["chat"], **keys).report("run")
        interrupt(job.job(seed=1, **keys), patch, 3)
        with Store.create(job.store).protect_from_gc():
            for key in s3.files.find(job.store):
                job.write(key.removeprefix("bucket/"), s3.files.cat_file(key))
        expected = {
            "finished": finished["metrics"]["after"],
            "resumed": job.report("run")["metrics"]["after"],
        }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    release = Path(__file__).parent / version("headrace")
    (release / "services").mkdir(parents=True, exist_ok=True)
    if not (release / "interface.txt").exists():
        (release / "interface.txt").write_text("".join(f"{fact}\n" for fact in facts()))
    recorders = {kind: partial(record_job, kind) for kind in (*RECORDS, "documents")}
    recorders |= {"services/mongodb": record_mongodb, "services/object_store": record_object_store}
    for name, record in recorders.items():
        if not (archive := release / f"{name}.tar.xz").exists():
            with tempfile.TemporaryDirectory() as folder:
                record(Path(folder))
                with tarfile.open(archive, "w:xz") as tar:
                    tar.add(folder, ".")
