"""Gradient accumulation, the AdamW update and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Any

import torch

from headrace.models.quantization import import_bitsandbytes
from headrace.parallel.fsdp import full_tensor, local_shard
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plans.seeds import derive_seed
from headrace.plugin.learner import Learner
from headrace.settings.job import Training

_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_GROWTH_STEPS = 500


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


def accumulate_gradients(
    learner: Learner, batch: Batch, seed: int, ranks: Ranks, loss_scale: float = 1.0
) -> dict[str, float]:
    """Backpropagate each term of a step's loss, and sum the gradients and the metrics over terms and ranks.

    The gradients are those of the loss times `loss_scale`. Return the summed metrics. This is a collective:
    every rank must call it.
    """
    local_metrics: dict[str, float | torch.Tensor] = defaultdict(float)
    # Seeding each term by its position makes dropout the same after a resume, with no RNG state to save.
    torch.manual_seed(derive_seed(seed, batch["step"], ranks.rank, 0))
    terms = learner.terms(batch)
    try:
        for next_index, term in enumerate(terms, 1):
            roots = [(term.loss * loss_scale, None)] if term.loss is not None else []
            if pairs := [*roots, *term.gradients]:
                torch.autograd.backward([tensor for tensor, _ in pairs], [grad for _, grad in pairs])
            for name, value in term.metrics.items():
                local_metrics[name] += value
            torch.manual_seed(derive_seed(seed, batch["step"], ranks.rank, next_index))
    finally:
        if isinstance(terms, Generator):  # after an error it holds a pass, and may have changed the model
            terms.close()
    ranks.sum_gradients(p for p in learner.module.parameters() if p.requires_grad)
    return ranks.sum_values({name: float(value) for name, value in local_metrics.items()})


class Optimizer:
    """AdamW over a module's trainable parameters, with gradient clipping and the learning-rate schedule."""

    def __init__(self, module: torch.nn.Module, training: Training, total_steps: int | None) -> None:
        self._training = training
        self._total_steps = total_steps
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.loss_scale = _FIRST_LOSS_SCALE if training.precision == "fp16" else None
        """In fp16, the factor that keeps small gradients from becoming 0. `step` divides by it."""
        in_fp32 = list(self._parameters.values())
        self._adamws: list[torch.optim.Optimizer] = []
        if training.optimizer == "adamw_8bit":
            # The rare tokens' rows have outliers that 8 bits would lose (Dettmers et al., 2022).
            embeddings = {each.weight for each in module.modules() if isinstance(each, torch.nn.Embedding)}
            groups = _group_by_decay([p for p in in_fp32 if p not in embeddings], training)
            self._adamws.append(import_bitsandbytes().optim.AdamW8bit(groups, betas=training.betas))
            in_fp32 = [p for p in in_fp32 if p in embeddings]
        self._adamws.append(
            torch.optim.AdamW(_group_by_decay(in_fp32, training), betas=training.betas, fused=True)
        )
        self._adamw_of = {
            p: adamw for adamw in self._adamws for each in adamw.param_groups for p in each["params"]
        }

    def step(self, step: int) -> dict[str, float]:
        """Clip the gradients, update the weights for `step`, counted from 0, and zero the gradients.

        Return `lr` and `grad_norm`, which is the norm before clipping. If that is not finite, nothing
        changes.
        """
        parameters = self._parameters.values()
        for parameter in parameters if self.loss_scale else ():
            if parameter.grad is not None:
                parameter.grad.div_(self.loss_scale or 1.0)
        grad_norm = float(
            full_tensor(torch.nn.utils.clip_grad_norm_(parameters, self._training.clip or math.inf))
        )
        lr = compute_lr(self._training, step, self._total_steps)
        for adamw in self._adamws:
            for group in adamw.param_groups:
                group["lr"] = lr
            if math.isfinite(grad_norm):
                adamw.step()
            adamw.zero_grad()
        if self.loss_scale and math.isfinite(grad_norm) and (step + 1) % _LOSS_SCALE_GROWTH_STEPS == 0:
            self.loss_scale *= 2
        return {"lr": lr, "grad_norm": grad_norm}

    def lower_loss_scale(self) -> bool:
        """Halve the scale after the gradients have overflowed. Return False if it cannot be the cause."""
        if not self.loss_scale or self.loss_scale <= 1:
            return False
        self.loss_scale /= 2
        return True

    def state_tensors(self) -> dict[str, torch.Tensor]:
        """Return AdamW's state under keys such as `NAME/exp_avg`, which do not depend on parameter order."""
        return {
            # The 8-bit state has a plain number as its step, and code books that all parameters share.
            f"{name}/{key}": torch.as_tensor(value).clone() if key.startswith(("step", "qmap")) else value
            for name, parameter in self._parameters.items()
            for key, value in self._adamw_of[parameter].state.get(parameter, {}).items()
        }

    def load_state_tensors(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Restore this rank's shard of the state from full tensors, keyed as in `state_tensors`."""
        for path, value in tensors:
            name, _, key = path.rpartition("/")
            parameter = self._parameters[name]
            is_number = value.dtype == torch.int64
            self._adamw_of[parameter].state[parameter][key] = (
                int(value) if is_number else local_shard(value, parameter)
            )


def _group_by_decay(parameters: list[torch.nn.Parameter], training: Training) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": training.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
    ]
