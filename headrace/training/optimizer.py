"""One step of AdamW, with its schedule."""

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


def learning_rate(training: Training, step: int, steps: int | None) -> float:
    """From step 0. Neither end has a rate of 0, which would waste a batch. With no end, it is constant."""
    if steps is None:
        return training.peak_lr
    step = min(step, steps - 1)  # a round is finished even past `steps`
    warmup = math.ceil(training.warmup * steps)
    if step < warmup:
        return training.peak_lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    factor = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1.0}
    return training.peak_lr * factor[training.decay]


def accumulate(learner: Learner, batch: Batch, seed: int, ranks: Ranks) -> dict[str, float]:
    """Leaves the gradient of the whole step on every rank, and returns the step's metrics."""
    sums: dict[str, float | torch.Tensor] = defaultdict(float)
    # Seeding by position makes dropout the same after a resume, with no generator state to keep.
    torch.manual_seed(derive_seed(seed, batch["step"], ranks.rank, 0))
    for number, term in enumerate(learner.terms(batch), 1):
        if term.loss is not None:
            term.loss.backward()
        for name, value in term.metrics.items():
            sums[name] += value
        torch.manual_seed(derive_seed(seed, batch["step"], ranks.rank, number))
    ranks.sum_gradients(p for p in learner.module.parameters() if p.requires_grad)
    return ranks.sum_values({name: float(value) for name, value in sums.items()})


class Optimizer:
    def __init__(self, module: torch.nn.Module, training: Training, steps: int | None) -> None:
        self._training, self._steps = training, steps
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        matrices = [p for p in self._parameters.values() if p.ndim > 1]
        vectors = [p for p in self._parameters.values() if p.ndim <= 1]  # biases and norms do not decay
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": training.weight_decay},
            {"params": vectors},
        ]
        self._adamw = torch.optim.AdamW(groups, betas=training.betas, weight_decay=0.0, fused=True)

    def step(self, step: int) -> dict[str, float]:
        """Clips, updates and clears the gradient."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._training.clip or math.inf)
        rate = learning_rate(self._training, step, self._steps)
        for group in self._adamw.param_groups:
            group["lr"] = rate
        self._adamw.step()
        self._adamw.zero_grad()
        return {"lr": rate, "grad_norm": float(full_tensor(norm))}

    def tensors(self) -> dict[str, torch.Tensor]:
        """The state, keyed by parameter name, so that it does not depend on their order."""
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }

    def load_tensors(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for path, value in tensors:
            name, _, key = path.rpartition("/")
            parameter = self._parameters[name]
            self._adamw.state[parameter][key] = local_shard(value, parameter)
