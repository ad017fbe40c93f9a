"""The `next_token` objective, for supervised fine-tuning and pretraining of a causal language model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from headrace.plugin import Objective

if TYPE_CHECKING:
    from headrace.plugin.learner import Learner, Setup


class NextToken(Objective):
    """Weighted cross-entropy on the trained tokens, divided by their number in the whole step."""

    needs = frozenset({"labels"})

    @classmethod
    def learner(cls, settings: Any, setup: Setup) -> Learner:
        from headrace.plugins.language.learner import LanguageLearner  # imports torch

        return LanguageLearner(setup)
