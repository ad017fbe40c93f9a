"""The `contrastive` objective."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from headrace.plugin import Objective
from headrace.plugins.retrieval.settings import MEASURES, ContrastiveSettings

if TYPE_CHECKING:
    from headrace.plugin.learner import Learner, Setup


class Contrastive(Objective):
    """InfoNCE over each query's group and the in-batch negatives, with distillation and answer terms."""

    Settings = ContrastiveSettings
    needs = frozenset({"texts"})

    @classmethod
    def metrics(cls, settings: ContrastiveSettings) -> dict[str, Literal["higher", "lower"]]:
        return dict.fromkeys(MEASURES, "higher")

    @classmethod
    def learner(cls, settings: ContrastiveSettings, setup: Setup) -> Learner:
        from headrace.plugins.retrieval.learner import EmbeddingLearner

        return EmbeddingLearner(settings, setup)
