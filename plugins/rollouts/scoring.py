"""Evaluation by reward: generates a reply to each held-out prompt, and has a scorer plugin score it."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, TypedDict

from headrace.errors import JobError
from headrace.manifest import SourceEntry
from headrace.plugin import Scorer
from headrace.plugin.learner import Scoring, Setup
from headrace.plugins.language.generation import Prompt
from headrace.plugins.rollouts.settings import LossSettings, find_scorer
from headrace.shards.groups import GroupReader
from headrace.store import Store
from headrace.store.paths import write_file

FORMAT = 1
"""The version of the lines of replies.jsonl."""

Generate = Callable[[Sequence[Prompt], int], Iterable[str]]
"""Takes prompts and a limit on new tokens, and yields the text of the reply to each."""


class RewardMetrics(TypedDict):
    """How a scorer rates the model's greedy replies to some held-out prompts."""

    reward: float | None
    """The mean score, or None if there is no prompt."""
    prompts: int
    """The number of prompts. Equal prompts of one source count once."""


class _ReplyLine(TypedDict):
    """One line of replies.jsonl."""

    format: int
    source: str
    messages: list[dict[str, str]]
    reply: str
    reward: float


def evaluate_rewards(
    setup: Setup, settings: LossSettings, generate: Generate, scoring: Scoring
) -> tuple[RewardMetrics, dict[str, RewardMetrics]]:
    """Return the mean reward over all sources, and that of each source by its name.

    This also adds each prompt's reward to `scoring.units`, and writes replies.jsonl to `scoring.folder`.
    """
    assert settings.scorer
    scorer_ref = find_scorer(settings.scorer, setup.folder)
    scorer = scorer_ref.create()
    by_source: dict[str, RewardMetrics] = {}
    lines: list[_ReplyLine] = []
    for source in setup.manifest.sources:
        if not source.held_out:
            continue
        # Reversed, so that a prompt which several records have keeps the first of them.
        record_by_prompt = dict(reversed(list(_held_out_prompts(setup.store, source))))
        replies = generate(list(record_by_prompt), settings.max_new_tokens)
        rewards = []
        for (record_id, record_json), reply in zip(record_by_prompt.values(), replies, strict=True):
            record = json.loads(record_json)
            reward = _score_reply(scorer_ref.name, scorer, record, reply)
            rewards.append(reward)
            scoring.units.add("reward", record_id, reward)
            lines.append(
                _ReplyLine(
                    format=FORMAT, source=source.name, messages=record["messages"], reply=reply, reward=reward
                )
            )
        by_source[source.name] = {"reward": fmean(rewards), "prompts": len(rewards)}
    if not lines:
        return {"reward": None, "prompts": 0}, by_source
    write_file(scoring.folder / "replies.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())
    return {"reward": fmean(line["reward"] for line in lines), "prompts": len(lines)}, by_source


def _held_out_prompts(store: Store, source: SourceEntry) -> Iterator[tuple[Prompt, tuple[str, str]]]:
    """Yield what precedes each held-out record's first reply, with its id and `Outcome.scorer_record`."""
    for group in source.held_out:
        for shard, rows in GroupReader(store, group).iter_shards():
            records = shard.column("record")
            for row in rows.tolist():
                if row and records[row] == records[row - 1]:  # not the record's first row
                    continue
                prompt_length = next(iter(shard.tokens("starts", row)), None)  # None if there is no reply
                ids = shard.tokens("input_ids", row)[:prompt_length]
                images = shard.strings("images", row)[: shard.value("prompt_images", row)]
                record = shard.value("record_id", row).hex(), shard.value("reference", row)
                yield Prompt(tuple(ids.tolist()), tuple(images)), record


def _score_reply(scorer_name: str, scorer: Scorer, record: dict[str, Any], reply: str) -> float:
    """Return the scorer's reward. Raise `JobError` if the scorer fails or the reward is not finite."""
    try:
        reward = float(scorer.score(record, reply))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"train.scorer: {scorer_name} failed on the reply {reply[:80]!r}: {error!r}") from None
    if not math.isfinite(reward):
        raise JobError(f"train.scorer: {scorer_name} gave {reward} for the reply {reply[:80]!r}.")
    return reward
