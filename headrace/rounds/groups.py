"""The groups of a sampled round: their rewards, which replies are trained, and the account of them all."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from headrace.errors import Drop
from headrace.models import Model
from headrace.plugin.examples import Example
from headrace.plugin.sampling import Draw, HasPrompts, SampledGroup
from headrace.rounds.rewards import Rewarder
from headrace.runs.sampled import QuotedGroup
from headrace.shards.accounting import Account
from headrace.workspace import Workspace

_CUT_OFF = "replies cut off at the limit, scored and trained without a stop token"
_QUOTED_GROUPS = 3
_QUOTED_REPLIES = 4
_MAX_QUOTED_CHARS = 600


class Group(NamedTuple):
    """A prompt with all replies that were drawn for it. It has none if no scorer applies to it."""

    example: Example
    draws: list[Draw]


class GroupRater:
    """Applies a job's scorers and its keys for advantages."""

    def __init__(self, workspace: Workspace, kind: HasPrompts, model: Model) -> None:
        self.rewarder = Rewarder(workspace, kind)
        self._kind = kind
        self._model = model
        self._settings = workspace.job.kinds[workspace.job.kind].settings

    def reward(self, groups: Sequence[Group]) -> Account:
        """Set the reward of each reply, and return their account. Those that are kept will be trained."""
        replies = [(example, draw) for example, draws in groups for draw in draws]
        parse = self._kind.create_parser(self._model, [group.example for group in groups])
        outcomes = self.rewarder.reward(
            [(each, parse(each, self._kind.decode(draw))) for each, draw in replies]
        )
        dropped, notes = Counter[str](), Counter[str]()
        for (_, draw), outcome in zip(replies, outcomes, strict=True):
            notes[_CUT_OFF] += draw.is_truncated
            if isinstance(outcome, str):
                dropped[f"the scorer {outcome} raised"] += 1
            else:
                draw.reward = outcome
        for group in groups:
            advantages = self._compute_advantages(group)
            dropped.update(each.reason for _, each in advantages if isinstance(each, Drop))
            notes["groups without variance"] += len({draw.reward for draw, _ in advantages}) == 1
            notes["prompts that no scorer applies to, not sampled"] += not group.draws
        return Account(len(replies), len(replies) - dropped.total(), 0, dict(dropped), dict(+notes))

    def select_trained(self, groups: Sequence[Group]) -> list[SampledGroup]:
        """Return the rewarded groups that have a reply to train, with only those replies."""
        selected = []
        for group in groups:
            kept = [
                (draw, each) for draw, each in self._compute_advantages(group) if not isinstance(each, Drop)
            ]
            if kept:
                selected.append(
                    SampledGroup(group.example, [draw for draw, _ in kept], [each for _, each in kept])
                )
        return selected

    def quote(self, groups: Sequence[Group]) -> list[QuotedGroup]:
        """Return the first few prompts and replies, for the report."""
        return [
            QuotedGroup(
                self._kind.build_record(example)["messages"][-1]["content"][-_MAX_QUOTED_CHARS:],
                [
                    (self._kind.decode(each).text[:_MAX_QUOTED_CHARS], each.reward)
                    for each in draws[:_QUOTED_REPLIES]
                ],
            )
            for example, draws in [group for group in groups if group.draws][:_QUOTED_GROUPS]
        ]

    def _compute_advantages(self, group: Group) -> list[tuple[Draw, float | Drop]]:
        scored = [draw for draw in group.draws if draw.reward is not None]
        advantages = self._kind.compute_advantages(self._settings, [draw.reward or 0.0 for draw in scored])
        return list(zip(scored, advantages, strict=True))


def summarize_groups(groups: Sequence[Group]) -> dict[str, float]:
    """Return the mean reward and length of all replies, and the share that was cut off."""
    draws = [draw for group in groups for draw in group.draws]
    columns: dict[str, list[float]] = {
        "reward": [draw.reward for draw in draws if draw.reward is not None],
        "length": [len(draw.ids) for draw in draws],
        "cut_off": [draw.is_truncated for draw in draws],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
