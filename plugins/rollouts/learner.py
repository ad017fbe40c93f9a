"""Trains a language model by policy gradient, and scores it by cross-entropy or by reward."""

from collections.abc import Callable

import torch

from headrace.causal.micro_batch import MicroBatch
from headrace.plans.batch import Batch
from headrace.plugin.learner import Scoring, Setup
from headrace.plugins.language.learner import LanguageLearner, Weighing
from headrace.plugins.rollouts import scoring as rewards
from headrace.plugins.rollouts.collate import COLUMNS
from headrace.plugins.rollouts.losses import Loss, Tokens
from headrace.plugins.rollouts.settings import PolicySettings
from headrace.scores import Metrics


class PolicyLearner(LanguageLearner):
    columns = COLUMNS

    def __init__(self, loss: Loss, settings: PolicySettings, setup: Setup) -> None:
        super().__init__(setup)
        self._loss, self._settings = loss, settings

    def evaluate(self, scoring: Scoring) -> Metrics:
        """The policy loss is no measure of a model, so it is not among these."""
        metrics = dict(super().evaluate(scoring))
        if self._settings.scorer:
            scored = rewards.evaluate(self._setup, self._settings, self._generate, scoring)
            sources = {name: each | scored["sources"][name] for name, each in metrics["sources"].items()}
            metrics |= dict(scored) | {"sources": sources}
        return metrics

    def _scored(self, batch: Batch) -> Batch:
        return batch | {"loss_weights": batch["loss_weights"] * (batch["advantages"] > 0)}

    def _weigh(self, samples: MicroBatch, batch: Batch, log_chances: Callable[[], torch.Tensor]) -> Weighing:
        """The loss is differentiated as a function of the logprobs, so it may span several chunks."""
        own = {name: values[samples.targets] for name, values in samples.columns.items()}
        ages = (batch.get("global_step", batch["step"] + 1) - own["policy_steps"]).nan_to_num(0).clamp(min=0)
        tokens = Tokens(
            log_chances().requires_grad_(), own["logprobs"], own["advantages"], ages, own["reply_ids"]
        )
        losses = self._loss(tokens, self._settings)
        by_token, by_reply = 1 / batch["denominator"], 1 / (tokens.reply_sizes * batch["replies"])
        shares = by_token if self._settings.reduction == "token" else by_reply
        loss = (losses.each * samples.weights[samples.targets] * shares).sum()
        metrics = {
            "loss": loss.detach(),
            "clipped": losses.clipped.sum() * by_token,
            "ratio": losses.ratios.detach().sum() * by_token,
        }
        for name, key, values in (
            ("reward", "rewards", own["rewards"].nan_to_num(0)),
            ("age", "policy_steps", ages),
        ):
            if known := batch["replies_with"][key]:
                metrics[name] = (values / tokens.reply_sizes).sum() / known
        return -torch.autograd.grad(loss, tokens.logprobs)[0], metrics
