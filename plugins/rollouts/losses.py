"""The policy losses. Each gives a loss for every trained token, which the learner weights and averages.

In the formulas, logp is a token's logprob under the policy being trained, and A is its reply's advantage.
r = exp(logp - sampler logp) is the importance ratio, and (low, high) is `clip_ratio`.

What the papers call a sequence is one reply here, so merging calls into one conversation changes no loss.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from headrace.plugins.rollouts.settings import PolicySettings

_MAX_LOG_RATIO = 30.0  # keeps the ratio finite, and lies far beyond any clip


@dataclass(frozen=True)
class LossInputs:
    """What a policy loss reads of a micro-batch's trained tokens. Every tensor is `[targets]`."""

    policy_logprobs: Tensor
    """The logprobs under the model being trained. The loss is differentiated by these."""
    sampler_logprobs: Tensor
    """The logprobs under the model that sampled the tokens, or NaN where they are unknown."""
    advantages: Tensor
    """The advantage of the token's reply."""
    ages: Tensor
    """By how many steps the sampler's weights lag behind the policy's, or 0 where that is unknown."""
    reply_ids: Tensor
    """A number that is the same for all tokens of one reply."""

    @cached_property
    def log_ratios(self) -> Tensor:
        """log r. A token without a sampler logprob counts as on-policy: its r is 1, but has a gradient."""
        is_unknown = self.sampler_logprobs.isnan()
        old_logprobs = torch.where(is_unknown, self.policy_logprobs.detach(), self.sampler_logprobs)
        return (self.policy_logprobs - old_logprobs).clamp(max=_MAX_LOG_RATIO)

    @cached_property
    def reply_lengths(self) -> Tensor:
        """For each token, the number of trained tokens in its reply."""
        return self.sum_over_reply(torch.ones_like(self.advantages))

    def sum_over_reply(self, values: Tensor) -> Tensor:
        """Return, for each token, the sum of `values` over all tokens of its reply."""
        sums = values.new_zeros(int(self.reply_ids.max()) + 1).index_add(0, self.reply_ids, values)
        return sums[self.reply_ids]


@dataclass(frozen=True)
class LossOutputs:
    """What a policy loss returns. Every tensor is `[targets]`."""

    token_losses: Tensor
    """The loss of each token, before weighting and reduction."""
    ratios: Tensor
    """The importance ratios, for the log."""
    is_clipped: Tensor
    """Whether the clip or the ratio mask has removed the token's gradient."""


LossFunction = Callable[[LossInputs, PolicySettings], LossOutputs]


def grpo_loss(inputs: LossInputs, settings: PolicySettings) -> LossOutputs:
    """Return -min(r A, clip(r, low, high) A), with a ratio r for each token.

    This is the clipped objective of PPO, as GRPO uses it (Shao et al., 2024, arXiv:2402.03300).
    """
    return _clipped_loss(inputs.log_ratios.exp(), inputs, settings)


def gspo_loss(inputs: LossInputs, settings: PolicySettings) -> LossOutputs:
    """Return -min(s A, clip(s, low, high) A), where s = exp(mean of log r over the token's reply).

    From "Group Sequence Policy Optimization" (Zheng et al., 2025, arXiv:2507.18071).
    """
    mean_log_ratios = inputs.sum_over_reply(inputs.log_ratios) / inputs.reply_lengths
    return _clipped_loss(mean_log_ratios.exp(), inputs, settings)


def minirl_loss(inputs: LossInputs, settings: PolicySettings) -> LossOutputs:
    """Return -stopgrad(r) A logp, which is REINFORCE with an importance weight for each token.

    Nothing is clipped, so only `ratio_mask` limits the ratio.
    """
    ratios = inputs.log_ratios.exp().detach()
    token_losses = -ratios * inputs.advantages * inputs.policy_logprobs
    outputs = LossOutputs(token_losses, ratios, is_clipped=torch.zeros_like(ratios).bool())
    return _apply_ratio_mask(outputs, inputs, settings)


def cross_entropy_loss(inputs: LossInputs, settings: PolicySettings) -> LossOutputs:
    """Return -logp, whatever the advantage: supervised training on the replies that pass the filters."""
    is_clipped = torch.zeros_like(inputs.policy_logprobs).bool()
    return LossOutputs(-inputs.policy_logprobs, inputs.log_ratios.exp(), is_clipped)


def estimate_kl(inputs: LossInputs, reference_logprobs: Tensor, settings: PolicySettings) -> Tensor:
    """Return r (exp(d) - d - 1) for each token, where d is its logprob under the reference, less logp.

    This is the estimate of KL(policy || reference) in GRPO's paper. With the factor r, its gradient is that
    of the divergence too (DeepSeek-AI, 2025, arXiv:2512.02556). The value of r is capped at the clip's upper
    bound, or one stale token could be the whole update.
    """
    differences = (reference_logprobs - inputs.policy_logprobs).clamp(max=_MAX_LOG_RATIO)
    excess = (inputs.log_ratios.detach() - math.log(settings.clip_ratio[1])).clamp(min=0)
    return (inputs.log_ratios - excess).exp() * (differences.expm1() - differences)


def _clipped_loss(ratios: Tensor, inputs: LossInputs, settings: PolicySettings) -> LossOutputs:
    """Return PPO's clipped loss for these ratios, with the ratio mask applied."""
    unclipped = ratios * inputs.advantages
    clipped = ratios.clamp(*settings.clip_ratio) * inputs.advantages
    is_clipped = clipped < unclipped
    outputs = LossOutputs(-torch.where(is_clipped, clipped, unclipped), ratios, is_clipped)
    return _apply_ratio_mask(outputs, inputs, settings)


def _apply_ratio_mask(outputs: LossOutputs, inputs: LossInputs, settings: PolicySettings) -> LossOutputs:
    """Zero the loss of tokens whose ratio has gone too far in the direction of their advantage.

    With `ratio_mask` set and w = cap exp(-age decay), those are the tokens for which

        A > 0 and r > 1 + (high - 1) w,  or  A < 0 and r < 1 - (1 - low) w.
    """
    if settings.ratio_mask is None:
        return outputs
    low, high = settings.clip_ratio
    width = settings.ratio_mask.cap * (-inputs.ages * settings.ratio_mask.decay).exp()
    is_masked = (inputs.advantages > 0) & (outputs.ratios > 1 + (high - 1) * width)
    is_masked |= (inputs.advantages < 0) & (outputs.ratios < 1 - (1 - low) * width)
    token_losses = outputs.token_losses.masked_fill(is_masked, 0)
    return LossOutputs(token_losses, outputs.ratios, outputs.is_clipped | is_masked)
