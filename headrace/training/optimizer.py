"""Gradient accumulation, the AdamW update and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from headrace.parallel.fsdp import full_tensor, local_shard
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plans.seeds import derive_seed
from headrace.plugin.learner import Learner
from headrace.settings.job import Training


def compute_lr(training: Training, step: int, total_steps: int | None) -> float:
    """Return the learning rate of a step, counted from 0: a linear warmup, and then `training.decay`.

    Neither the first step nor the last has a rate of 0, which would waste a batch. Without `total_steps`, the
    rate is constant.
    """
    if total_steps is None:
        return training.peak_lr
    step = min(step, total_steps - 1)  # a queue's last round is trained to its end, even past `total_steps`
    warmup_steps = math.ceil(training.warmup * total_steps)
    if step < warmup_steps:
        return training.peak_lr * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "none": 1.0}
    return training.peak_lr * factors[training.decay]


def accumulate_gradients(learner: Learner, batch: Batch, seed: int, ranks: Ranks) -> dict[str, float]:
    """Backpropagate each term of a step's loss, and sum the gradients and the metrics over terms and ranks.

    Return the summed metrics. This is a collective: every rank must call it.
    """
    local_metrics: dict[str, float | torch.Tensor] = defaultdict(float)
    # Seeding each term by its position makes dropout the same after a resume, with no RNG state to save.
    torch.manual_seed(derive_seed(seed, batch["step"], ranks.rank, 0))
    for next_index, term in enumerate(learner.terms(batch), 1):
        if term.loss is not None:
            term.loss.backward()
        for name, value in term.metrics.items():
            local_metrics[name] += value
        torch.manual_seed(derive_seed(seed, batch["step"], ranks.rank, next_index))
    ranks.sum_gradients(p for p in learner.module.parameters() if p.requires_grad)
    return ranks.sum_values({name: float(value) for name, value in local_metrics.items()})


class Optimizer:
    """AdamW over a module's trainable parameters, with gradient clipping and the learning-rate schedule."""

    def __init__(self, module: torch.nn.Module, training: Training, total_steps: int | None) -> None:
        self._training = training
        self._total_steps = total_steps
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        decay = [p for p in self._parameters.values() if p.ndim > 1]
        no_decay = [p for p in self._parameters.values() if p.ndim <= 1]  # biases and norms
        groups: list[dict[str, Any]] = [
            {"params": decay, "weight_decay": training.weight_decay},
            {"params": no_decay},
        ]
        self._adamw = torch.optim.AdamW(groups, betas=training.betas, weight_decay=0.0, fused=True)

    def step(self, step: int) -> dict[str, float]:
        """Clip the gradients, update the weights for `step`, counted from 0, and zero the gradients.

        Return `lr` and `grad_norm`, which is the norm before clipping.
        """
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._training.clip or math.inf)
        lr = compute_lr(self._training, step, self._total_steps)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self._adamw.zero_grad()
        return {"lr": lr, "grad_norm": float(full_tensor(grad_norm))}

    def state_tensors(self) -> dict[str, torch.Tensor]:
        """Return AdamW's state under keys such as `NAME/exp_avg`, which do not depend on parameter order."""
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }

    def load_state_tensors(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Restore this rank's shard of the state from full tensors, keyed as in `state_tensors`."""
        for path, value in tensors:
            name, _, key = path.rpartition("/")
            parameter = self._parameters[name]
            self._adamw.state[parameter][key] = local_shard(value, parameter)
