"""Rewards sampled replies with the job's scorers. A scorer that fails costs a reply, and not the run."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from headrace.errors import HeadraceError, JobError
from headrace.job.scorers import JobScorer, compute_reward
from headrace.plugin import Reply, Scorer
from headrace.plugin.examples import Example, HasExamples
from headrace.plugin.scorer import Answer, ScorerContext
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_OUTAGES_IN_A_ROW = 3
"""A service that fails on this many replies in a row, after its own retries, is taken to be down."""

_Outcome = float | Exception


class Rewarder:
    """The scorers that have a weight."""

    def __init__(self, workspace: Workspace, kind: HasExamples) -> None:
        self._kind = kind
        self._context = ScorerContext(workspace.job.folder, workspace.store)
        self._scorers = [(scorer, scorer.ref.create()) for scorer in workspace.job.scorers if scorer.weight]
        self._warned: set[str] = set()

    def applies_to(self, example: Example) -> bool:
        """Return whether replies to a prompt can get a reward. A scorer that raises here fails on each."""
        return any(self._applies(plugin, example) is not False for _, plugin in self._scorers)

    def reward(self, answers: Sequence[tuple[Example, Reply]]) -> list[float | str]:
        """Return each reply's reward, or the name of a scorer that has failed on it.

        Raise `JobError` if no reply gets a reward, since the scorer is then the likelier cause.
        """
        scores: list[dict[str, float]] = [{} for _ in answers]
        failures: dict[int, tuple[str, Exception]] = {}
        for scorer, plugin in self._scorers:
            for index, outcome in self._rate(plugin, answers).items():
                if isinstance(outcome, Exception):
                    failures.setdefault(index, (scorer.name, outcome))
                else:
                    scores[index][scorer.name] = outcome
        for name, error in failures.values():
            cause = str(error) if isinstance(error, HeadraceError) else repr(error)
            if len(failures) == len(answers):
                raise JobError(
                    f"scorers: none of a round's {len(answers):,} replies could be scored. {name}: {cause}"
                )
            if name not in self._warned:
                self._warned.add(name)
                log.warning(
                    "Replies on which %s fails are counted and not trained. The first: %s", name, cause
                )
        scorers: list[JobScorer] = [scorer for scorer, _ in self._scorers]
        return [
            failures[n][0] if n in failures else compute_reward(scorers, each) or 0.0
            for n, each in enumerate(scores)
        ]

    def _applies(self, plugin: Scorer, example: Example) -> bool | Exception:
        try:
            return bool(plugin.applies_to(self._kind.build_record(example)))
        except Exception as error:
            return error

    def _rate(self, plugin: Scorer, answers: Sequence[tuple[Example, Reply]]) -> dict[int, _Outcome]:
        """Return, by index, the outcome for each reply that the scorer applies to."""
        applies = [self._applies(plugin, example) for example, _ in answers]
        outcomes: dict[int, _Outcome] = {
            n: each for n, each in enumerate(applies) if isinstance(each, Exception)
        }
        indices = [index for index, each in enumerate(applies) if each is True]

        def rate(some: list[int]) -> dict[int, _Outcome]:
            rated = [Answer(self._kind.build_record(answers[index][0]), answers[index][1]) for index in some]
            return {
                n: rating.score
                for n, rating in zip(some, plugin.rate_answers(rated, self._context), strict=True)
            }

        if plugin.is_batched:
            with suppress(HeadraceError):  # the replies are then rated one by one, to find those at fault
                return outcomes | rate(indices)
        outages = 0
        for index in indices:
            try:
                outcomes |= rate([index])
                outages = 0
            except Exception as error:
                outcomes[index] = error
                outages += isinstance(error, HeadraceError) and not isinstance(error, JobError)
                if outages == _MAX_OUTAGES_IN_A_ROW:
                    raise
        return outcomes
