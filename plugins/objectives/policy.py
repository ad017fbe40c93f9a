"""The objectives for rollouts. plugins/rollouts/losses.py states their formulas and papers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from headrace.plugin import Objective
from headrace.plugins.rollouts.settings import LossSettings, PolicySettings, find_scorer
from headrace.settings.plugin_spec import PluginSpec

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class _PolicyObjective(Objective):
    """Trains a `PolicyLearner` with one of the losses in plugins/rollouts/losses.py."""

    Settings: ClassVar[type[LossSettings]] = PolicySettings
    needs = frozenset({"advantages"})
    loss_name: ClassVar[str]
    """The name of the loss function. Its module imports torch, so only `learner` looks it up."""

    @classmethod
    def metrics(cls, settings: LossSettings) -> dict[str, Literal["higher", "lower"]]:
        """Return `loss`, preceded by `reward` if the job has a scorer, so that a gate defaults to that."""
        return {"reward": "higher", "loss": "lower"} if settings.scorer else {"loss": "lower"}

    @classmethod
    def scoring_inputs(cls, settings: LossSettings, folder: Path) -> object:
        """Return the scorer's cache key, so that a changed scorer evaluates again, or None without one."""
        return settings.scorer and find_scorer(settings.scorer, folder).cache_key

    @classmethod
    def reward_scorer(cls, settings: LossSettings) -> PluginSpec | None:
        return settings.scorer

    @classmethod
    def reference(cls, settings: LossSettings) -> str | None:
        return settings.reference

    @classmethod
    def workload(cls, settings: LossSettings, job: JobInfo, model: Model) -> Workload | None:
        from headrace.plugins.language.workload import describe_workload  # it imports torch

        return describe_workload(job, model)

    @classmethod
    def learner(cls, settings: LossSettings, setup: Setup) -> Learner:
        from headrace.plugins.rollouts import losses
        from headrace.plugins.rollouts.learner import PolicyLearner

        return PolicyLearner(getattr(losses, cls.loss_name), PolicySettings(**dict(settings)), setup)


class Grpo(_PolicyObjective):
    """For rollouts: the clipped policy gradient, with a ratio for each token."""

    loss_name = "grpo_loss"


class Gspo(_PolicyObjective):
    """For rollouts: the clipped policy gradient, with one ratio for each reply."""

    loss_name = "gspo_loss"


class MiniRl(_PolicyObjective):
    """For rollouts: the policy gradient, with each token weighted by its ratio."""

    loss_name = "minirl_loss"


class CrossEntropy(_PolicyObjective):
    """For rollouts: plain cross-entropy on the replies that pass the filters."""

    Settings = LossSettings
    loss_name = "cross_entropy_loss"
