"""The contract of a scorer, which rates a reply that the model has generated."""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from headrace.errors import JobError
from headrace.plugin.base import InlinePlugin
from headrace.plugin.reply import Reply
from headrace.store import Store

T = TypeVar("T")


class Answer(NamedTuple):
    """A held-out record, and the model's reply to it."""

    record: dict[str, Any]
    reply: Reply


class Rating(NamedTuple):
    """What a scorer makes of one reply."""

    score: float
    subscores: dict[str, float]
    """By name, those of `Scorer.submetrics` that apply to the record."""
    reason: str = ""
    """An explanation, which is saved with the reply."""


@dataclass(frozen=True)
class ScorerContext:
    """What a built-in scorer may use besides its settings."""

    folder: Path
    """The job file's folder, which relative paths start from."""
    store: Store


class Scorer(InlinePlugin, ABC):
    """Rates the reply that a model generates for a held-out prompt. The mean is a metric of the job.

    A job lists it under `scorers`, as `NAME`, or as `{use: NAME, key: value}` to set the keys of its
    `Settings`. A rollouts job may also name one as `train.scorer`, whose metric is `reward`. Changing a
    scorer or its keys scores the saved replies again. It retrains nothing, unless it chooses the checkpoint
    or gives the reward of a job with `sample`.

        class Close(Scorer):
            class Settings(Settings):
                tolerance: int = 0

            def score(self, record, reply):
                answer = reply.content
                return answer.isdecimal() and abs(int(answer) - record["answer"]) <= self.settings.tolerance
    """

    @abstractmethod
    def score(self, record: dict[str, Any], reply: Reply) -> float:
        """Return the score of `reply`, as a finite number. Higher is better.

        `record` has the held-out record's own keys, such as an answer, and the prompt as `messages`. Under
        `scorers` it also has `tools`, and for a chat the reply in the data as `reference`, which is a `Reply`
        too. An exception or a value that is not finite fails the evaluation. It never counts as a score of 0.
        Under `sample`, a training reply that it fails on is counted and left out.
        """

    def applies_to(self, record: dict[str, Any]) -> bool:
        """Return whether to score this record. It sees no reply, so all models face the same records."""
        return True

    # The remaining members are for built-in scorers only, and may change.

    submetrics: ClassVar[tuple[str, ...]] = ()
    """The further metrics that `rate_answers` may give. A job has each as `SCORER/NAME`."""
    is_batched: ClassVar[bool] = False
    """Whether `rate_answers` is faster for many replies at once, and caches what it has rated."""

    @classmethod
    def read_inputs(cls, settings: Any, folder: Path) -> object:
        """Return the content of the files that the settings name, for cache keys. `folder` is the job's."""
        return None

    def check_ready(self, records: Sequence[dict[str, Any]], context: ScorerContext) -> None:
        """Raise `JobError` for what would fail the scoring of these records, before generation begins."""

    def rate_answers(self, answers: Sequence[Answer], context: ScorerContext) -> list[Rating]:
        """Rate all replies to one source."""
        return [Rating(call_on_answer(self._score_finite, answer), {}) for answer in answers]

    def summarize_answers(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """Return JSON values that describe the replies and are no scores. Each appears as `SCORER/NAME`."""
        return {}

    def _score_finite(self, record: dict[str, Any], reply: Reply) -> float:
        score: float | None = self.score(record, reply)
        if score is None or not math.isfinite(score := float(score)):
            raise JobError(f"gave {score} for the reply {reply[:80]!r}.")
        return score


def call_on_answer(function: Callable[[dict[str, Any], Reply], T], answer: Answer) -> T:
    """Call a scorer's method, and turn the errors that a retry cannot cure into `JobError`."""
    try:
        return function(*answer)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise JobError(f"failed on the reply {answer.reply[:80]!r}: {error!r}, at {place}") from None
