"""The policy losses, for each trained token. A sequence is one reply, so merging calls changes no loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from headrace.plugins.rollouts.settings import PolicySettings

_LARGEST_LOG_RATIO = 30.0  # keeps the ratio finite, and far beyond any clip


@dataclass(frozen=True)
class Tokens:
    """Each is [trained tokens]."""

    logprobs: Tensor
    sampled: Tensor
    """The sampler's logprobs, or NaN."""
    advantages: Tensor
    ages: Tensor
    reply_ids: Tensor

    @cached_property
    def log_ratios(self) -> Tensor:
        old = torch.where(self.sampled.isnan(), self.logprobs.detach(), self.sampled)
        return (self.logprobs - old).clamp(max=_LARGEST_LOG_RATIO)

    def over_reply(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its reply."""
        return values.new_zeros(int(self.reply_ids.max()) + 1).index_add(0, self.reply_ids, values)[
            self.reply_ids
        ]

    @cached_property
    def reply_sizes(self) -> Tensor:
        return self.over_reply(torch.ones_like(self.advantages))


@dataclass(frozen=True)
class Losses:
    each: Tensor
    ratios: Tensor
    clipped: Tensor
    """The tokens whose gradient the clip or the mask has removed."""


Loss = Callable[[Tokens, PolicySettings], Losses]


def grpo(tokens: Tokens, settings: PolicySettings) -> Losses:
    return _clipped(tokens.log_ratios.exp(), tokens, settings)


def gspo(tokens: Tokens, settings: PolicySettings) -> Losses:
    return _clipped((tokens.over_reply(tokens.log_ratios) / tokens.reply_sizes).exp(), tokens, settings)


def minirl(tokens: Tokens, settings: PolicySettings) -> Losses:
    ratios = tokens.log_ratios.exp().detach()
    return _masked(
        -ratios * tokens.advantages * tokens.logprobs,
        ratios,
        torch.zeros_like(ratios).bool(),
        tokens,
        settings,
    )


def cross_entropy(tokens: Tokens, settings: PolicySettings) -> Losses:
    return Losses(-tokens.logprobs, tokens.log_ratios.exp(), torch.zeros_like(tokens.logprobs).bool())


def _clipped(ratios: Tensor, tokens: Tokens, settings: PolicySettings) -> Losses:
    plain, bounded = ratios * tokens.advantages, ratios.clamp(*settings.clip_ratio) * tokens.advantages
    return _masked(-torch.where(bounded < plain, bounded, plain), ratios, bounded < plain, tokens, settings)


def _masked(
    each: Tensor, ratios: Tensor, clipped: Tensor, tokens: Tokens, settings: PolicySettings
) -> Losses:
    if settings.ratio_mask is None:
        return Losses(each, ratios, clipped)
    (low, high), mask = settings.clip_ratio, settings.ratio_mask
    reach = mask.cap * (-tokens.ages * mask.decay).exp()
    beyond = (tokens.advantages > 0) & (ratios > 1 + (high - 1) * reach)
    beyond |= (tokens.advantages < 0) & (ratios < 1 - (1 - low) * reach)
    return Losses(each.masked_fill(beyond, 0), ratios, clipped | beyond)
