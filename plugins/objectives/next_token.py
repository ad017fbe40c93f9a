"""The `next_token` objective, for supervised fine-tuning and pretraining of a causal language model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from headrace.plugin import Objective

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class NextToken(Objective):
    """Weighted cross-entropy on the trained tokens, divided by their number in the whole step."""

    needs = frozenset({"labels"})

    @classmethod
    def workload(cls, settings: Any, job: JobInfo, model: Model) -> Workload | None:
        from headrace.plugins.language.workload import describe_workload  # it imports torch

        return describe_workload(job, model)

    @classmethod
    def learner(cls, settings: Any, setup: Setup) -> Learner:
        from headrace.plugins.language.learner import LanguageLearner  # imports torch

        return LanguageLearner(setup)
