"""The loss and gradient of one step on the device, against those on the CPU in fp32."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu_check.jobs import Checks, Job, NotCheckedError, build, chats, pairs, tunes
from headrace.causal.kernels import Kernel
from headrace.causal.sample_attention import VARLEN
from headrace.causal.tree_attention import FLEX, TreeAttention
from headrace.models.precision import has_fast_bf16
from headrace.plugin.examples import Prompt
from headrace.training.optimizer import accumulate_gradients

TOLERANCES = {"fp32": 1e-3, "bf16": 0.06, "fp16": 0.02}
"""For the gradient, in relative norm. They are a few times what rounding gives on the CPU."""
LORA = {"lora": {"rank": 4}}


def take_step(folder: Path, job: Job, **train: Any) -> tuple[dict[str, float], torch.Tensor]:
    builder = build(folder, job, **train)
    trained = [weight for weight in builder.learner.module.train().parameters() if weight.requires_grad]
    generator = torch.Generator().manual_seed(0)
    for weight in trained if builder.setup.training.lora else ():  # half of an adapter starts at 0
        weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
    batch = next(iter(builder.loader("train")))
    metrics = accumulate_gradients(builder.learner, batch, 0, builder.setup.ranks, 256.0)
    return metrics, torch.cat([weight.grad.flatten().cpu() for weight in trained if weight.grad is not None])


def compare_step(
    folder: Path,
    device: str,
    make_job: Callable[..., Job],
    precision: str,
    kernel: Kernel | None,
    **keys: Any,
) -> str:
    if precision == "bf16" and device == "cuda" and not has_fast_bf16(device):
        raise NotCheckedError("this GPU has no bf16")
    job = make_job(folder, **keys)
    expected, expected_gradient = take_step(folder, job, device="cpu", precision="fp32")
    with mock.patch.object(kernel, "run", wraps=kernel.run) if kernel else nullcontext() as calls:
        metrics, gradient = take_step(folder, job, device=device, precision=precision)
    error = float((gradient - expected_gradient).norm() / expected_gradient.norm())
    detail = f"loss {metrics['loss']:.4f} against {expected['loss']:.4f}, gradient off by {error:.1e}"
    assert error <= TOLERANCES[precision], detail
    assert abs(metrics["loss"] / expected["loss"] - 1) <= TOLERANCES[precision] / 3, detail
    if keys.get("has_prefix"):
        assert metrics["computed_tokens"] < metrics["tokens"], "no prefix was shared"
    if kernel and device == "cuda" and has_fast_bf16(device):  # older GPUs need the portable code
        assert calls.called, "the kernel was not used"
        assert all(kernel.verdicts.values()), "the kernel failed its trial, and the portable code ran"
    return detail


def compare_without_flex(folder: Path, device: str) -> str:
    failing = mock.patch.object(TreeAttention, "flex", side_effect=RuntimeError("the check has disabled it"))
    with failing, mock.patch.object(FLEX, "verdicts", {}):
        return compare_step(folder, device, chats, "fp16", None, has_prefix=True)


def compare_replies(folder: Path, device: str) -> str:
    prompts = [Prompt(tuple(range(40, 50 + 7 * number)), 12) for number in range(6)]
    builders = (build(folder, chats(folder), device=each, precision="fp32") for each in ("cpu", device))
    expected, actual = (dict(builder.complete_prompts(prompts)) for builder in builders)
    assert actual == expected, f"{actual} are not {expected}"
    in_half = dict(build(folder, chats(folder), device=device, precision="fp16").complete_prompts(prompts))
    same = sum(in_half[number].text[:1] == expected[number].text[:1] for number in expected)
    assert same >= len(prompts) - 1, f"in fp16 only {same} replies begin alike"
    return f"{len(prompts)} equal replies"


def checks(folder: Path, device: str) -> Checks:
    step = partial(compare_step, folder, device)
    trees = partial(step, chats, "bf16", FLEX, has_prefix=True)
    yield "Packed rows in fp32", partial(step, chats, "fp32", None)
    yield "Packed rows in bf16", partial(step, chats, "bf16", VARLEN)
    yield "Packed rows in fp16", partial(step, chats, "fp16", VARLEN)
    yield "A sliding window", partial(step, chats, "bf16", VARLEN, architecture="mistral")
    yield "A mixture of experts", partial(step, chats, "bf16", VARLEN, architecture="mixtral")
    yield "Prefix trees", trees
    yield "Prefix trees with activation checkpointing", partial(trees, activation_checkpointing=True)
    yield "Prefix trees without FlexAttention", partial(compare_without_flex, folder, device)
    yield "LoRA", partial(step, chats, "bf16", VARLEN, **LORA, activation_checkpointing=True)
    yield "QLoRA", partial(step, chats, "bf16", VARLEN, **LORA, quantize="nf4")
    yield "Retrieval", partial(step, pairs, "fp16", None, gradient_cache=True)
    yield "Music", partial(step, tunes, "bf16", VARLEN)
    yield "Greedy replies", partial(compare_replies, folder, device)
