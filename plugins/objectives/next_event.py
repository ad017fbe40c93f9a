"""The `next_event` objective, which trains the music model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headrace.plugin import Objective
from headrace.plugins.music.settings import NextEventSettings

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class NextEvent(Objective):
    """For music: cross-entropy on the example's event tokens, given its accompaniment and description."""

    Settings = NextEventSettings
    needs = frozenset({"channels"})
    lr = 1e-3  # the decoder starts from random weights

    @classmethod
    def workload(cls, settings: NextEventSettings, job: JobInfo, model: Model) -> Workload | None:
        from headrace.plugins.music.workload import describe_workload  # it imports torch

        return describe_workload(settings, job, model)

    @classmethod
    def learner(cls, settings: NextEventSettings, setup: Setup) -> Learner:
        from headrace.plugins.music.learner import MusicLearner  # it imports torch

        return MusicLearner(settings, setup)
