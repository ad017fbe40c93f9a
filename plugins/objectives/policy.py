"""The objectives for rollouts. plugins/rollouts/losses.py has their formulas."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from headrace.plugin import Objective
from headrace.plugins.rollouts.settings import LossSettings, PolicySettings, find_scorer

if TYPE_CHECKING:
    from headrace.plugin.learner import Learner, Setup


class _Policy(Objective):
    Settings: ClassVar[type[LossSettings]] = PolicySettings
    needs = frozenset({"advantages"})
    loss: ClassVar[str]

    @classmethod
    def metrics(cls, settings: LossSettings) -> dict[str, Literal["higher", "lower"]]:
        return {"reward": "higher", "loss": "lower"} if settings.scorer else {"loss": "lower"}

    @classmethod
    def scoring_inputs(cls, settings: LossSettings, folder: Path) -> object:
        return settings.scorer and find_scorer(settings.scorer, folder).cache_key

    @classmethod
    def learner(cls, settings: LossSettings, setup: Setup) -> Learner:
        from headrace.plugins.rollouts import losses
        from headrace.plugins.rollouts.learner import PolicyLearner

        return PolicyLearner(getattr(losses, cls.loss), PolicySettings(**dict(settings)), setup)


class Grpo(_Policy):
    """For rollouts: the clipped policy gradient, with a ratio for each token."""

    loss = "grpo"


class Gspo(_Policy):
    """For rollouts: the clipped policy gradient, with one ratio for each reply."""

    loss = "gspo"


class MiniRl(_Policy):
    """For rollouts: the policy gradient, with each token weighted by its ratio."""

    loss = "minirl"


class CrossEntropy(_Policy):
    """For rollouts: plain cross-entropy on the replies that pass the filters."""

    Settings = LossSettings
    loss = "cross_entropy"
