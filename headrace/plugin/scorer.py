"""The contract of a scorer, which rewards a reply that the model has generated."""

from abc import ABC, abstractmethod
from typing import Any

from headrace.plugin.base import InlinePlugin


class Scorer(InlinePlugin, ABC):
    """Rewards the reply that a model generates for a held-out prompt. The mean is the metric `reward`.

    A rollouts job names it as `train.scorer: NAME`, or as `{use: NAME, key: value}` to set the keys of its
    `Settings`. Values that differ from the defaults are part of the evaluation's cache key, so changing one
    scores the models again. It does not retrain them.

        class Close(Scorer):
            class Settings(Settings):
                tolerance: int = 0

            def score(self, record, reply):
                return reply.isdecimal() and abs(int(reply) - record["answer"]) <= self.settings.tolerance
    """

    @abstractmethod
    def score(self, record: dict[str, Any], reply: str) -> float:
        """Return the reward for `reply`, as a finite number. Higher is better.

        `record` has the prompt as `messages`, and the held-out record's other keys, such as an answer. An
        exception or a value that is not finite fails the evaluation. It never counts as a reward of 0.
        """
