"""The learner that trains a language model by policy gradient."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import cast

import torch

from headrace.causal.micro_batch import MicroBatch
from headrace.plugin.learner import Setup, Term
from headrace.plugins.language.learner import LanguageLearner, ObjectiveOutput
from headrace.plugins.language.logprobs import Predictions
from headrace.plugins.language.reference import Reference
from headrace.plugins.language.rows import TokenSequence, list_sequences
from headrace.plugins.rollouts.batch import RolloutBatch
from headrace.plugins.rollouts.losses import LossFunction, LossInputs, estimate_kl
from headrace.plugins.rollouts.settings import PolicySettings

log = logging.getLogger(__name__)

_COLUMNS = ("advantages", "logprobs", "policy_steps", "rewards", "reply_ids")
_MAX_SAMPLER_GAP = 0.2
"""The mean distance, in nats, between two logprobs from the same weights that rounding may still explain."""


class PolicyLearner(LanguageLearner[RolloutBatch]):
    """Trains a language model on rollouts, with one of the per-token losses of losses.py."""

    def __init__(self, loss_function: LossFunction, settings: PolicySettings, setup: Setup) -> None:
        is_sampled = setup.manifest.recipes[setup.manifest.kind].get("is_sampled", False)
        super().__init__(setup, has_dropout=not is_sampled and settings.kl is None)
        self._loss_function = loss_function
        self._settings = settings
        self._must_check_sampler = is_sampled

    def prepare_run(self, batches: Iterable[RolloutBatch]) -> None:
        if self._settings.kl is not None:
            self._reference.prepare_run(each for batch in batches for each in _list_trained(batch))

    def prepare_round(self, batches: Iterable[RolloutBatch]) -> None:
        if self._settings.kl is not None and (batches := list(batches)):
            sequences = (each for batch in batches for each in _list_trained(batch))
            self._reference.prepare_round(sequences, batches[0].get("temperature", 1.0))

    def terms(self, batch: RolloutBatch) -> Iterator[Term]:
        columns, temperature = list(_COLUMNS), batch.get("temperature", 1.0)
        if self._settings.kl is not None:
            values = torch.zeros_like(batch["advantages"])
            if logprobs := self._reference.find_logprobs(_list_trained(batch), temperature):
                values[batch["loss_weights"] != 0] = torch.cat(logprobs)
            batch = cast(RolloutBatch, {**batch, "reference_logprobs": values})
            columns.append("reference_logprobs")
        micro_batches = self._runner.cutter.cut_step(batch, self._setup.passes, columns)
        differentiate = partial(self._differentiate_loss, batch)
        yield from self._run_passes(micro_batches, differentiate, batch["denominator"], temperature)
        if self._setup.ranks.is_main:
            mean_length = batch["denominator"] / batch["replies"]
            yield Term(None, {"loss": 0.0, "tokens": 0, "length": mean_length, **batch.get("sampled", {})})

    @cached_property
    def _reference(self) -> Reference:
        model = self._setup.find_named_reference() or self._setup.model
        return Reference(model, self._setup, self._runner, self.module, per_token=True)

    def _reweight_for_evaluation(self, batch: RolloutBatch) -> RolloutBatch:
        """Keep the replies with a positive advantage. The policy loss would be no measure of quality."""
        return {**batch, "loss_weights": batch["loss_weights"] * (batch["advantages"] > 0)}

    def _differentiate_loss(
        self, batch: RolloutBatch, micro_batch: MicroBatch, predictions: Predictions
    ) -> ObjectiveOutput:
        """Compute the policy loss from all of the micro-batch's logprobs, and differentiate it by them.

        The step's loss is the sum of the per-token losses, each times its loss weight, and divided by:

        - `reduction: token`: the trained tokens of the step.
        - `reduction: sequence`: the tokens of its reply, times the trained replies of the step.
        """
        targets = micro_batch.target_indices
        columns = {name: values[targets] for name, values in micro_batch.columns.items()}
        global_step = batch.get("global_step", batch["step"] + 1)
        logprobs, entropies = predictions.compute_logprobs_and_entropies()
        inputs = LossInputs(
            policy_logprobs=logprobs.requires_grad_(),
            sampler_logprobs=columns["logprobs"],
            advantages=columns["advantages"],
            ages=(global_step - columns["policy_steps"]).nan_to_num(0).clamp(min=0),
            reply_ids=columns["reply_ids"],
        )
        if self._must_check_sampler and not inputs.ages.any():
            self._check_sampler(inputs)
        outputs = self._loss_function(inputs, self._settings)
        token_losses, token_scale = outputs.token_losses, 1 / batch["denominator"]
        # Each metric is this micro-batch's part of a mean over the whole step.
        metrics = {
            "clipped": outputs.is_clipped.sum() * token_scale,
            "ratio": outputs.ratios.detach().sum() * token_scale,
            "entropy": entropies.sum() * token_scale,
        }
        if self._settings.kl is not None:
            divergences = estimate_kl(inputs, columns["reference_logprobs"], self._settings)
            token_losses = token_losses + self._settings.kl * divergences
            metrics["kl"] = divergences.detach().sum() * token_scale
        sequence_scale = 1 / (inputs.reply_lengths * batch["replies"])
        scale = token_scale if self._settings.reduction == "token" else sequence_scale
        loss = (token_losses * micro_batch.weights[targets] * scale).sum()
        if reply_count := batch["replies_with"]["rewards"]:
            metrics["reward"] = (columns["rewards"].nan_to_num(0) / inputs.reply_lengths).sum() / reply_count
        if reply_count := batch["replies_with"]["policy_steps"]:
            metrics["age"] = (inputs.ages / inputs.reply_lengths).sum() / reply_count
        (logprob_grads,) = torch.autograd.grad(loss, inputs.policy_logprobs)
        # A token's cross-entropy is minus its logprob.
        return ObjectiveOutput(-logprob_grads, {"loss": loss.detach(), **metrics})

    def _check_sampler(self, inputs: LossInputs) -> None:
        """Warn, once, if replies from the present weights have other logprobs than the trainer gives them."""
        gap = float(inputs.log_ratios.detach().abs().mean())
        if gap > _MAX_SAMPLER_GAP:
            self._must_check_sampler = False
            log.warning(
                "The sampler's logprobs differ from the trainer's by %.2f a token. A server must serve "
                "the job's `model`, and at a temperature other than 1 it needs "
                "`--logprobs-mode processed_logprobs`.",
                gap,
            )


def _list_trained(batch: RolloutBatch) -> list[TokenSequence]:
    return [sequence for sequence in list_sequences(batch) if sequence.is_target.any()]
