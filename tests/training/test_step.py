"""A step that runs out of memory."""

import json

import pytest
import torch

from headrace.causal.forward import Forward
from tests.support import sums
from tests.training.runs import TRAIN, interrupt, logged, uninterrupted

# The objective of a rank that has room for 60 tokens.
CRAMPED = """
import torch
from headrace.plugins.objectives.next_token import NextToken

class Cramped(NextToken):
    @classmethod
    def learner(cls, settings, setup):
        def check(module, inputs):
            if setup.ranks.rank == 1 and module.training and inputs[0].numel() > 60:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        learner = super().learner(settings, setup)
        learner.module.get_input_embeddings().register_forward_pre_hook(check)
        return learner
"""


@pytest.fixture
def job(fresh):
    return fresh.job(sums(40), seq_len=192, train=TRAIN | {"steps": 4})


def limit_memory(monkeypatch, has_room):
    """The failure comes after the forward pass, when earlier passes have left their gradients."""
    original, sizes = Forward.__call__, []

    def call(self, micro_batch, **options):
        output = original(self, micro_batch, **options)
        if torch.is_grad_enabled():
            sizes.append(len(micro_batch.computed_ids))
            if not has_room(sizes, self.model.model.layers[0].gradient_checkpointing):
                torch.empty(1 << 60, dtype=torch.uint8)
        return output

    monkeypatch.setattr(Forward, "__call__", call)
    return sizes


def assert_same_steps(report, expected):
    for name in ("loss", "grad_norm", "tokens"):
        ours, theirs = ([line[name] for line in logged(each)] for each in (report, expected))
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_step_is_repeated_in_smaller_passes_which_a_resumed_run_keeps(job, monkeypatch):
    expected = uninterrupted(job)
    sizes = limit_memory(monkeypatch, lambda sizes, _: sizes[-1] <= 100 and len(sizes) != 4)
    interrupt(job, monkeypatch, 3)
    assert sizes[0] > 100
    failed = len(sizes)
    result = job.cli("run", "--json")
    assert "run out of memory" not in result.err
    assert max(sizes[failed:]) <= 100
    assert_same_steps(json.loads(result.out), expected)


def test_a_sample_that_does_not_fit_alone_is_checkpointed(job, monkeypatch):
    expected = uninterrupted(job)
    limit_memory(monkeypatch, lambda sizes, is_checkpointed: sizes[-1] < 10 or is_checkpointed)
    result = job.cli("run", "--json")
    assert "is repeated in passes of up to" in result.err
    assert "with activation checkpointing" in result.err
    assert_same_steps(json.loads(result.out), expected)
    forbidden = "--set", "train.activation_checkpointing=false", "--set", "seed=1"
    assert "Step 1 does not fit in memory" in job.refusal("run", *forbidden)


def test_ranks_start_again_with_smaller_passes_if_one_runs_out(job):
    job.write("cramped.py", CRAMPED)
    job.job(seq_len=96, train=TRAIN | {"steps": 2, "objective": "cramped:Cramped"})
    result = job.cli("run", "--json", "--set", "train.devices=2")
    assert "has run out of memory" in result.err
    assert_same_steps(json.loads(result.out), uninterrupted(job))
