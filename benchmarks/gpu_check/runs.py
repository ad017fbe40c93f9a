"""Whole runs on the device, which score, train, save and score again, against the same on the CPU."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from uuid import uuid4

import torch

from benchmarks.gpu_check.jobs import Checks, NotCheckedError, build, chats, open_job
from benchmarks.random_models import save_model, write_full_rows
from headrace.flows.run import run_job
from headrace.models.lifetime import release_memory
from headrace.training.optimizer import Optimizer
from headrace.training.step import Stepper

TOLERANCE = 0.01


def compare_run(folder: Path, device: str, devices: int = 1, **keys: Any) -> str:
    if device == "cuda" and torch.cuda.device_count() < devices:
        raise NotCheckedError(f"it needs {devices} GPUs")
    job, scores = chats(folder, steps=4, rows_per_step=2, lr=3e-3, checkpoint_every=2, **keys), []
    for train in ({"device": "cpu"}, {"device": device, "devices": devices, "precision": "auto"}):
        with open_job(folder, job | {"holdout": 0.25}, uuid4().hex, **train) as workspace:
            scores.append(
                [run["loss"] for run in map(run_job(workspace)["metrics"].get, ("before", "after"))]
            )
    detail = "held-out loss {1[0]:.4f} to {1[1]:.4f}, against {0[0]:.4f} to {0[1]:.4f}".format(*scores)
    assert all(abs(ours / theirs - 1) <= TOLERANCE for theirs, ours in zip(*scores, strict=True)), detail
    assert scores[1][1] < scores[1][0] * (1 - 2 * TOLERANCE), detail
    return detail


def compare_streamed(folder: Path, device: str) -> str:
    with mock.patch("headrace.models.loading._must_stream", return_value=True):
        return compare_run(folder, device, lora={"rank": 8})


def run_out_of_memory(folder: Path, device: str) -> str:
    """The step gets 60% of the memory that it took, so the allocator really fails."""
    if device != "cuda":
        raise NotCheckedError("it needs a GPU")
    write_full_rows(folder / "long.jsonl", 8, 1024)
    model = save_model(folder / "deep", "tiny", num_hidden_layers=32)
    job = {"kind": "text", "model": model, "sources": ["long.jsonl"], "seq_len": 1024, "train": {}}

    def take_step() -> tuple[float, bool]:
        builder = build(folder, job, device=device)
        setup, learner = builder.setup, builder.learner
        stepper = Stepper(
            setup, learner, Optimizer(learner.module, setup.training, None), 0, folder / uuid4().hex
        )
        return stepper.take_step(next(iter(builder.loader("train"))), 0)["grad_norm"], setup.passes.is_shrunk

    release_memory()
    held = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    expected, _ = take_step()
    limit = held + 0.6 * (torch.cuda.max_memory_allocated() - held)
    release_memory()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        norm, is_shrunk = take_step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert is_shrunk, "the step did not run out of memory"
    assert abs(norm / expected - 1) <= TOLERANCE, f"the gradient's norm is {norm}, and not {expected}"
    return f"gradient norm {norm:.4f} against {expected:.4f}"


def checks(folder: Path, device: str) -> Checks:
    run = partial(compare_run, folder, device)
    yield "A run with 8-bit AdamW", partial(run, optimizer="adamw_8bit")
    yield "A run with QLoRA", partial(run, lora={"rank": 8}, quantize="nf4")
    yield "A run with LoRA, scored layer by layer", partial(compare_streamed, folder, device)
    yield "A run under DDP", partial(run, 2)
    yield "A run under FSDP", partial(run, 2, parallel="fsdp")
    yield "A step that runs out of memory", partial(run_out_of_memory, folder, device)
