"""The `contrastive` objective, which trains a text embedder on retrieval data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from headrace.plugin import Objective
from headrace.plugins.retrieval.settings import MEASURES, ContrastiveSettings

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class Contrastive(Objective):
    """Trains an embedder with InfoNCE over hard and in-batch negatives, and optional distillation.

    For a query q with the positive p, the loss is -log(exp(q·p / T) / sum of exp(q·c / T)), where T is the
    temperature, and c runs over the query's group and the in-batch negatives of all ranks. Teacher scores
    and answers add further terms, whose formulas are in plugins/retrieval/losses.py.
    """

    Settings = ContrastiveSettings
    needs = frozenset({"texts"})

    @classmethod
    def metrics(cls, settings: ContrastiveSettings) -> dict[str, Literal["higher", "lower"]]:
        return dict.fromkeys([*MEASURES, *(f"ndcg@10/{size}" for size in settings.matryoshka)], "higher")

    @classmethod
    def workload(cls, settings: ContrastiveSettings, job: JobInfo, model: Model) -> Workload | None:
        from headrace.plugins.retrieval.workload import describe_workload  # it imports torch

        return describe_workload(settings, job, model)

    @classmethod
    def learner(cls, settings: ContrastiveSettings, setup: Setup) -> Learner:
        from headrace.plugins.retrieval.learner import EmbeddingLearner  # it imports torch

        return EmbeddingLearner(settings, setup)
