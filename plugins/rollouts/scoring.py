"""Generates a reply to each held-out prompt, and has a scorer plugin reward it."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from headrace.errors import JobError
from headrace.manifest import SourceEntry
from headrace.plugin import Scorer
from headrace.plugin.learner import Scoring, Setup
from headrace.plugins.language.generation import Prompt
from headrace.plugins.rollouts.settings import LossSettings, find_scorer
from headrace.scores import Metrics
from headrace.shards.groups import OpenGroup
from headrace.store import Store
from headrace.store.paths import write_file

FORMAT = 1

Generate = Callable[[Sequence[Prompt], int], Iterable[str]]


def evaluate(setup: Setup, settings: LossSettings, generate: Generate, scoring: Scoring) -> Metrics:
    assert settings.scorer
    choice = find_scorer(settings.scorer, setup.folder)
    scorer, sources, lines = choice.create(), {}, list[dict[str, Any]]()
    for source in (source for source in setup.manifest.sources if source.held_out):
        prompts = dict(reversed(list(_prompts(setup.store, source))))  # each once, with its first record
        rewards = []
        for reference, reply in zip(
            prompts.values(), generate(list(prompts), settings.max_new_tokens), strict=True
        ):
            record = json.loads(reference)
            rewards.append(_reward(choice.name, scorer, record, reply))
            scoring.units.add("reward", str(len(lines)), rewards[-1])
            lines.append(
                {
                    "format": FORMAT,
                    "source": source.name,
                    "messages": record["messages"],
                    "reply": reply,
                    "reward": rewards[-1],
                }
            )
        sources[source.name] = {"reward": fmean(rewards), "prompts": len(rewards)}
    if lines:
        write_file(
            scoring.folder / "replies.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode()
        )
    return {
        "reward": fmean(line["reward"] for line in lines) if lines else None,
        "prompts": len(lines),
        "sources": sources,
    }


def _prompts(store: Store, source: SourceEntry) -> Iterator[tuple[Prompt, str]]:
    """What stands before the first reply of each held-out record."""
    for group in source.held_out:
        for shard, rows in OpenGroup(store, group).by_shard():
            records = shard.column("record")
            for row in (row for row in rows.tolist() if not row or records[row] != records[row - 1]):
                ids = shard.tokens("input_ids", row)[: next(iter(shard.tokens("starts", row)), None)]
                reference = shard.value("reference", row)
                shown = shard.value("prompt_images", row)
                yield Prompt(tuple(ids.tolist()), tuple(shard.strings("images", row)[:shown])), reference


def _reward(name: str, scorer: Scorer, record: dict[str, Any], reply: str) -> float:
    try:
        reward = float(scorer.score(record, reply))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"train.scorer: {name} failed on the reply {reply[:80]!r}: {error!r}") from None
    if not math.isfinite(reward):
        raise JobError(f"train.scorer: {name} gave {reward} for the reply {reply[:80]!r}.")
    return reward
