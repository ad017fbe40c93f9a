"""Rewards sampled replies with the job's scorers. A scorer that fails costs a reply, and not the run."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from headrace.errors import HeadraceError, JobError
from headrace.job.scorers import compute_reward
from headrace.plugin import Reply, Scorer
from headrace.plugin.examples import Example, HasExamples
from headrace.plugin.scorer import Answer, ScorerContext
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_FAILED_PROMPTS = 16
"""A scorer that fails on all replies to this many prompts in a row is taken to be at fault itself."""
_MAX_OUTAGE_PROMPTS = 3
"""The same for a service, each of whose failures has already been retried."""

Answers = Sequence[tuple[Example, Reply]]


class Rewarder:
    """The scorers that have a weight."""

    def __init__(self, workspace: Workspace, kind: HasExamples) -> None:
        self._kind = kind
        self._context = ScorerContext(workspace.job.folder, workspace.store)
        self._scorers = [scorer for scorer in workspace.job.scorers if scorer.weight]
        self._plugins = {scorer.name: scorer.ref.create() for scorer in self._scorers}
        self._failed_prompts: dict[str, set[str]] = defaultdict(set)
        """By scorer, the records that it has failed on since its last score."""
        self._warned: set[str] = set()

    def applies_to(self, example: Example) -> bool:
        """Return whether replies to a prompt can get a reward. A scorer that raises here fails on each."""
        try:
            return any(
                plugin.applies_to(self._kind.build_record(example)) for plugin in self._plugins.values()
            )
        except Exception:
            return True

    def reward(self, answers: Answers) -> list[float | str]:
        """Return each reply's reward, or the name of a scorer that has failed on it."""
        scores: list[dict[str, float]] = [{} for _ in answers]
        failures: dict[int, str] = {}
        for name, plugin in self._plugins.items():
            if plugin.is_batched:
                with suppress(HeadraceError):  # the replies are then rated one by one, to find those at fault
                    for index, score in self._rate(plugin, answers).items():
                        scores[index][name] = score
                    self._failed_prompts[name].clear()
                    continue
            for index, answer in enumerate(answers):
                try:
                    for score in self._rate(plugin, [answer]).values():
                        scores[index][name] = score
                        self._failed_prompts[name].clear()
                except Exception as error:
                    failures.setdefault(index, name)
                    self._note_failure(name, answer[0], error)
        return [
            failures.get(n) or compute_reward(self._scorers, each) or 0.0 for n, each in enumerate(scores)
        ]

    def _rate(self, plugin: Scorer, answers: Answers) -> dict[int, float]:
        """Return, by index, the score of each reply that a scorer applies to."""
        records = (Answer(self._kind.build_record(example), reply) for example, reply in answers)
        rated = {index: answer for index, answer in enumerate(records) if plugin.applies_to(answer.record)}
        ratings = plugin.rate_answers(list(rated.values()), self._context) if rated else []
        return {index: rating.score for index, rating in zip(rated, ratings, strict=True)}

    def _note_failure(self, name: str, example: Example, error: Exception) -> None:
        """Log a scorer's first error, and raise if it fails on prompt after prompt."""
        cause = str(error) if isinstance(error, HeadraceError) else repr(error)
        failed = self._failed_prompts[name]
        failed.add(example.record_id)
        is_outage = isinstance(error, HeadraceError) and not isinstance(error, JobError)
        if len(failed) >= (_MAX_OUTAGE_PROMPTS if is_outage else _MAX_FAILED_PROMPTS):
            message = f"scorers: {name} has failed on {len(failed)} prompts in a row. The last time: {cause}"
            raise (HeadraceError if is_outage else JobError)(message) from None
        if name not in self._warned:
            self._warned.add(name)
            log.warning("Replies on which %s fails are counted and not trained. The first: %s", name, cause)
