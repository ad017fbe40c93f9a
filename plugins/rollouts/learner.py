"""The learner that trains a language model by policy gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.causal.micro_batch import MicroBatch
from headrace.plugin.learner import Setup
from headrace.plugins.language.learner import LanguageLearner, ObjectiveOutput
from headrace.plugins.rollouts.batch import RolloutBatch
from headrace.plugins.rollouts.losses import LossFunction, LossInputs
from headrace.plugins.rollouts.settings import PolicySettings


class PolicyLearner(LanguageLearner[RolloutBatch]):
    """Trains a language model on rollouts, with one of the per-token losses of losses.py."""

    token_columns = ("advantages", "logprobs", "policy_steps", "rewards", "reply_ids")

    def __init__(self, loss_function: LossFunction, settings: PolicySettings, setup: Setup) -> None:
        super().__init__(setup)
        self._loss_function = loss_function
        self._settings = settings

    def _reweight_for_evaluation(self, batch: RolloutBatch) -> RolloutBatch:
        """Keep the replies with a positive advantage. The policy loss would be no measure of quality."""
        return {**batch, "loss_weights": batch["loss_weights"] * (batch["advantages"] > 0)}

    def _differentiate_loss(
        self, micro_batch: MicroBatch, batch: RolloutBatch, compute_logprobs: Callable[[], Tensor]
    ) -> ObjectiveOutput:
        """Compute the policy loss from all of the micro-batch's logprobs, and differentiate it by them.

        The step's loss is the sum of the per-token losses, each times its loss weight, and divided by:

        - `reduction: token`: the trained tokens of the step.
        - `reduction: sequence`: the tokens of its reply, times the trained replies of the step.
        """
        targets = micro_batch.target_indices
        columns = {name: values[targets] for name, values in micro_batch.columns.items()}
        global_step = batch.get("global_step", batch["step"] + 1)
        inputs = LossInputs(
            policy_logprobs=compute_logprobs().requires_grad_(),
            sampler_logprobs=columns["logprobs"],
            advantages=columns["advantages"],
            ages=(global_step - columns["policy_steps"]).nan_to_num(0).clamp(min=0),
            reply_ids=columns["reply_ids"],
        )
        outputs = self._loss_function(inputs, self._settings)
        token_scale = 1 / batch["denominator"]
        sequence_scale = 1 / (inputs.reply_lengths * batch["replies"])
        scale = token_scale if self._settings.reduction == "token" else sequence_scale
        loss = (outputs.token_losses * micro_batch.weights[targets] * scale).sum()

        # Each metric is this micro-batch's part of a mean over the whole step.
        metrics = {
            "loss": loss.detach(),
            "clipped": outputs.is_clipped.sum() * token_scale,
            "ratio": outputs.ratios.detach().sum() * token_scale,
        }
        if reply_count := batch["replies_with"]["rewards"]:
            metrics["reward"] = (columns["rewards"].nan_to_num(0) / inputs.reply_lengths).sum() / reply_count
        if reply_count := batch["replies_with"]["policy_steps"]:
            metrics["age"] = (inputs.ages / inputs.reply_lengths).sum() / reply_count
        (logprob_grads,) = torch.autograd.grad(loss, inputs.policy_logprobs)
        return ObjectiveOutput(-logprob_grads, metrics)  # a token's cross-entropy is minus its logprob
