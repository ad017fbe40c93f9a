"""The preference losses. Each returns some samples' part of the loss of a step.

In the formulas, logp is the sum of a reply's logprobs under the policy, and h = logp - reference logp.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from headrace.plugins.preference.collate import StepCounts
from headrace.plugins.preference.settings import DpoSettings, KtoSettings, PreferenceSettings

_MAX_MEAN_LOGPROB = -1e-7  # a certain reply would have infinite odds


@dataclass(frozen=True)
class Replies:
    """The replies of some samples. Every tensor is `[samples, 2]`, for the chosen reply and the rejected.

    The side that a thumb lacks has zeros.
    """

    logprobs: Tensor
    reference_logprobs: Tensor
    lengths: Tensor
    """The number of trained tokens."""
    prompt_logprobs: Tensor
    """The sum over a reply's other tokens, for a loss that `trains_prompts`."""

    @property
    def log_ratios(self) -> Tensor:
        return self.logprobs - self.reference_logprobs

    def take(self, samples: slice) -> "Replies":
        return Replies(*(values[samples] for values in vars(self).values()))


class PreferenceLoss(ABC):
    """A loss of whole replies, and the reward that it implies."""

    settings: PreferenceSettings
    needs_reference: ClassVar[bool] = True
    needs_baseline: ClassVar[bool] = False
    trains_prompts: ClassVar[bool] = False
    """Whether it needs `Replies.prompt_logprobs` of the chosen replies."""

    @abstractmethod
    def __call__(self, replies: Replies, counts: StepCounts, baseline: float) -> Tensor:
        """Return the scalar loss. `baseline` is the step's estimate of the KL divergence, if it is needed."""

    def compute_margins(self, replies: Replies) -> Tensor:
        """Return by how much each sample's chosen reply outscores its rejected one, `[samples]`."""
        chosen, rejected = (self.settings.beta * replies.log_ratios).T
        margins: Tensor = chosen - rejected
        return margins


@dataclass(frozen=True)
class DpoLoss(PreferenceLoss):
    """-(1 - e) log sigmoid(m) - e log sigmoid(-m), with m = beta (h of chosen - h of rejected).

    From "Direct Preference Optimization" (Rafailov et al., 2023, arXiv:2305.18290). e is `label_smoothing`.
    `ipo` is (d - 1 / (2 beta))^2, where d is that difference with each h divided by its reply's length (Azar
    et al., 2023, arXiv:2310.12036).
    """

    settings: DpoSettings

    def __call__(self, replies: Replies, counts: StepCounts, baseline: float) -> Tensor:
        settings = self.settings
        if settings.loss == "ipo":
            chosen, rejected = (replies.log_ratios / replies.lengths).T
            losses = (chosen - rejected - 1 / (2 * settings.beta)).square()
        else:
            margins, smoothing = self.compute_margins(replies), settings.label_smoothing
            losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        cross_entropy = -replies.logprobs[:, 0].sum() / counts["chosen_targets"]
        loss: Tensor = losses.sum() / counts["samples"] + settings.sft_weight * cross_entropy
        return loss


@dataclass(frozen=True)
class KtoLoss(PreferenceLoss):
    """1 - sigmoid(beta (h - z)) for a chosen reply, and 1 - sigmoid(beta (z - h)) for a rejected one.

    From "KTO: Model Alignment as Prospect Theoretic Optimization" (Ethayarajh et al., 2024,
    arXiv:2402.01306). The baseline z is the step's mean h of replies to other prompts, and at least 0. It has
    no gradient.
    """

    settings: KtoSettings
    needs_baseline = True

    def __call__(self, replies: Replies, counts: StepCounts, baseline: float) -> Tensor:
        settings = self.settings
        gains = settings.beta * (replies.log_ratios - baseline) * torch.tensor([1, -1])
        weights = torch.tensor([settings.desirable_weight, settings.undesirable_weight]) * (
            replies.lengths > 0
        )
        return (weights * (-gains).sigmoid()).sum() / counts["replies"]


@dataclass(frozen=True)
class OrpoLoss(PreferenceLoss):
    """The cross-entropy of the chosen conversation, less beta log sigmoid(log odds of chosen - of rejected).

    From "ORPO: Monolithic Preference Optimization without Reference Model" (Hong et al., 2024,
    arXiv:2403.07691). A reply's probability is exp(logp / length). As in TRL, the cross-entropy covers the
    prompt too.
    """

    settings: PreferenceSettings
    needs_reference = False
    trains_prompts = True

    def __call__(self, replies: Replies, counts: StepCounts, baseline: float) -> Tensor:
        means = (replies.logprobs / replies.lengths).clamp(max=_MAX_MEAN_LOGPROB)
        chosen, rejected = (means - (-means.expm1()).log()).T
        cross_entropy = -(replies.logprobs + replies.prompt_logprobs)[:, 0].sum() / counts["chosen_tokens"]
        return cross_entropy - self.settings.beta * logsigmoid(chosen - rejected).sum() / counts["samples"]

    def compute_margins(self, replies: Replies) -> Tensor:
        chosen, rejected = (self.settings.beta * replies.logprobs / replies.lengths).T
        margins: Tensor = chosen - rejected
        return margins
