import json

import pytest
import torch
from safetensors.torch import load_file

import headrace
from tests.causal.test_gradients import reference
from tests.support import sums
from tests.torchrun import torchrun
from tests.trainer_program import train


def test_two_ranks_and_a_resume_give_the_training_of_one_process(fresh):
    manifest, out = fresh.job(sums(60), seq_len=96).manifest(), fresh.folder
    alone = train(fresh.model, manifest, out / "alone", rows=2)
    losses = [entry["loss"] for entry in alone.state.log_history[:4]]
    first = next(iter(headrace.load(manifest, rows_per_step=4)))
    assert losses[0] == pytest.approx(reference(fresh.model, first)[0], rel=1e-3)

    torchrun(2, "tests.trainer_program", fresh.model, manifest, out / "two", "1")
    history = json.loads((out / "two/checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [entry["loss"] for entry in history] == pytest.approx(losses, rel=1e-3)

    train(fresh.model, manifest, out / "resumed", rows=2, resume=out / "alone/checkpoint-2")
    expected = load_file(out / "alone/checkpoint-4/model.safetensors")
    for name in ("two", "resumed"):
        torch.testing.assert_close(load_file(out / name / "checkpoint-4/model.safetensors"), expected)
