"""A small training job, and ways to interrupt it and to read what it leaves."""

import json
from pathlib import Path

from headrace.training.optimizer import Optimizer
from tests import tiny
from tests.support import sums

TRAIN = {
    "steps": 7,
    "rows_per_step": 2,
    "lr": 0.01,
    "checkpoint_every": 2,
    "keep_checkpoints": 2,
    "device": "cpu",
}


def job_for(fresh, **train):
    tiny.save_model(fresh.folder / "model", tokenizer=tiny.small_tokenizer(), attention_dropout=0.3)
    return fresh.job(sums(40), model="model", seq_len=96, holdout=0.2, train=TRAIN | train)


def weights(report):
    return (Path(report["model"]) / "model.safetensors").read_bytes()


def logged(report):
    return [
        json.loads(line) for line in (Path(report["model"]).parent / "metrics.jsonl").read_text().splitlines()
    ]


def interrupt(job, monkeypatch, at):
    original = Optimizer.step

    def step(self, number):
        if number == at:
            raise KeyboardInterrupt
        return original(self, number)

    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", step)
        assert job.cli("run").code == 130


def uninterrupted(job):
    store, job.store = job.store, job.folder / "other"
    report = job.report("run")
    job.store = store
    return report


def during_step(monkeypatch, at, action):
    original, done = Optimizer.step, []

    def step(self, number):
        if number == at and not done:
            done.append(action())
        return original(self, number)

    monkeypatch.setattr(Optimizer, "step", step)
