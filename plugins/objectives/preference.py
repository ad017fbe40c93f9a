"""The objectives for preferences. plugins/preference/losses.py states their formulas and papers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from headrace.errors import JobError
from headrace.plugin import Objective
from headrace.plugins.preference.records import THUMB_NOTES
from headrace.plugins.preference.settings import DpoSettings, KtoSettings, PreferenceSettings

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class _PreferenceObjective(Objective):
    """Trains a `PreferenceLearner` with one of the losses in plugins/preference/losses.py."""

    needs = frozenset({"is_chosen"})
    lr = 5e-6
    lora_lr = 5e-5
    relative_metrics: ClassVar[tuple[str, ...]] = ("preference_accuracy", "margin", "loss")
    measures_reply_length = True
    needs_pairs: ClassVar[bool] = True
    loss_name: ClassVar[str]
    """The name of the loss's class. Its module imports torch, so only `learner` looks it up."""

    @classmethod
    def metrics(cls, settings: Any) -> dict[str, Literal["higher", "lower"]]:
        return {
            "preference_accuracy": "higher",
            "likelihood_accuracy": "higher",
            "margin": "higher",
            "loss": "lower",
            "reply_length": "lower",
        }

    @classmethod
    def reference(cls, settings: Any) -> str | None:
        return settings.reference if cls.relative_metrics else None

    @classmethod
    def workload(cls, settings: Any, job: JobInfo, model: Model) -> Workload | None:
        from headrace.plugins.language.workload import describe_workload  # it imports torch

        workload = describe_workload(job, model)
        return workload and replace(workload, row_tokens=2 * workload.row_tokens)

    @classmethod
    def learner(cls, settings: Any, setup: Setup) -> Learner:
        from headrace.plugins.preference import losses
        from headrace.plugins.preference.learner import PreferenceLearner

        for source in setup.manifest.sources if cls.needs_pairs else ():
            if count := sum(source.account.notes.get(note, 0) for note in THUMB_NOTES.values()):
                raise JobError(
                    f"{source.name}: {count:,} of its records are single replies with a thumb, and "
                    f"`{cls.__name__.lower()}` needs pairs. Set `train.objective: kto`, which takes both."
                )
        return PreferenceLearner(getattr(losses, cls.loss_name)(settings), setup)


class Dpo(_PreferenceObjective):
    """For preferences: raises each chosen reply above its rejected one, relative to a reference model."""

    Settings = DpoSettings
    loss_name = "DpoLoss"


class Kto(_PreferenceObjective):
    """For preferences: raises desirable replies and lowers undesirable ones, and so needs no pairs."""

    Settings = KtoSettings
    loss_name = "KtoLoss"
    needs_pairs = False


class Orpo(_PreferenceObjective):
    """For preferences: fine-tunes on the chosen replies with an odds-ratio term, and needs no reference."""

    Settings = PreferenceSettings
    loss_name = "OrpoLoss"
    relative_metrics = ()
