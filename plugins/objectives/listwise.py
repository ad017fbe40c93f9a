"""The `listwise` objective, which trains a cross-encoder on reranking data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from headrace.plugin import Objective
from headrace.plugins.reranking.settings import ListwiseSettings
from headrace.plugins.retrieval.settings import MEASURES

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.models.memory import Workload
    from headrace.plugin.job_info import JobInfo
    from headrace.plugin.learner import Learner, Setup


class Listwise(Objective):
    """Trains a reranker with a softmax over each query's positive and negatives, and optional distillation.

    For a query q with the positive p, the loss is -log(exp(s(q, p)) / sum of exp(s(q, c))), where s is the
    model's score and c runs over the query's group (Gao et al., 2021).
    """

    Settings = ListwiseSettings
    needs = frozenset({"lists"})

    @classmethod
    def metrics(cls, settings: ListwiseSettings) -> dict[str, Literal["higher", "lower"]]:
        return dict.fromkeys(MEASURES, "higher")

    @classmethod
    def workload(cls, settings: ListwiseSettings, job: JobInfo, model: Model) -> Workload | None:
        """A term holds all passages of a query, so they count as one sample."""
        from headrace.models.memory import Workload  # these import torch
        from headrace.models.shape import ModelShape
        from headrace.plugins.reranking.model import OneScoreArchitecture, has_head
        from headrace.plugins.retrieval.micro_batches import PASS_TOKENS
        from headrace.plugins.retrieval.workload import find_seq_len

        shape = ModelShape.from_config(OneScoreArchitecture(), model)
        tokens = max(source.options["group_size"] for source in job.sources) * find_seq_len(job, model)
        return Workload(shape, tokens, tokens, PASS_TOKENS, takes_lora=has_head(model)) if shape else None

    @classmethod
    def learner(cls, settings: ListwiseSettings, setup: Setup) -> Learner:
        from headrace.plugins.reranking.learner import ListwiseLearner  # it imports torch

        return ListwiseLearner(settings, setup)
