"""The kind's part in `select`: each reply's advantage, and the filters. No shard is rewritten for them."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace.plugin import Drop
from headrace.plugins.rollouts.sampled import MISMATCH
from headrace.plugins.rollouts.settings import RolloutSettings
from headrace.shards.accounting import DUPLICATE
from headrace.shards.candidates import Candidates

log = logging.getLogger(__name__)


class _Row(msgspec.Struct):
    reward: float | None
    group_rewards: list[float] | None
    now: int | None
    starts: list[int]
    ends: list[int]
    own_advantages: list[float | None]
    steps: list[int | None]


class Baseline:
    def __init__(self, rewards: Sequence[float]) -> None:
        self.size, self._rewards = len(rewards), set(rewards)
        self._mean = fmean(rewards or [0])
        self._deviation = math.sqrt(fmean([(reward - self._mean) ** 2 for reward in rewards] or [0]))

    def advantage(self, reward: float, settings: RolloutSettings) -> float | None:
        """None if no other reward is there to compare with."""
        among = reward in self._rewards
        if self.size - among < 1:
            return None
        difference = reward - self._mean
        if abs(difference) <= 1e-9 * self._deviation or self._rewards == {reward}:
            return 0.0  # rounding must not pass for a signal
        if settings.baseline == "leave_one_out" and among:
            difference *= self.size / (self.size - 1)
        return (
            difference / self._deviation if settings.divide_by_std and len(self._rewards) > 1 else difference
        )


def select(settings: RolloutSettings, parts: Sequence[Candidates]) -> None:
    # A rollout that was dropped later, as for its length, was sampled all the same, so it counts in the mean.
    rewards: dict[bytes, list[float]] = defaultdict(list)
    for part in parts:
        for record, reward in enumerate(part.record_index.scores):
            if reward is not None and not (
                record in part.dropped and part.dropped[record].reason == DUPLICATE
            ):
                rewards[part.record_index.split_key(record)].append(reward)
    baselines = defaultdict(lambda: Baseline([]), {group: Baseline(each) for group, each in rewards.items()})
    newest = max(
        (pc.max(pc.list_flatten(p.open_shard().table["steps"])).as_py() or 0 for p in parts), default=0
    )

    alone: set[bytes] = set()
    for part in parts:
        before = len(alone)
        _select_part(settings, part, baselines, newest, alone)
        part.notes["groups without a baseline"] += len(alone) - before
    if mismatched := sum(part.notes[MISMATCH] for part in parts):
        log.warning(
            "Tokenizer mismatch: the sampled ids of %d replies are another tokenizer's. "
            "Those replies are encoded anew, and the ids are not used.",
            mismatched,
        )


def _select_part(
    settings: RolloutSettings,
    part: Candidates,
    baselines: dict[bytes, Baseline],
    newest: int,
    alone: set[bytes],
) -> None:
    rows = msgspec.convert(part.open_shard().table.select(_Row.__struct_fields__).to_pylist(), list[_Row])
    columns: dict[str, list[Any]] = {"advantages": [], "policy_steps": [], "rewards": []}
    drops: dict[int, Drop] = {}
    for number, (row, record) in enumerate(zip(rows, part.records.tolist(), strict=True)):
        group = part.record_index.split_key(record)
        baseline = baselines[group] if row.group_rewards is None else Baseline(row.group_rewards)
        shared = None if row.reward is None else baseline.advantage(row.reward, settings)
        now = newest if row.now is None else row.now
        advantages, refusals = [], []
        for own, step in zip(row.own_advantages, row.steps, strict=True):
            unrewarded = own is None and row.reward is None
            unmatched = own is None and shared is None and not unrewarded
            alone.update([group] if unmatched else [])
            advantage = (shared or 0.0) if own is None else own
            # Evaluation chooses for itself, so the filters pass over what is held out.
            why = (
                None
                if part.held[record]
                else _filter(settings, advantage, 0 if step is None else now - step, unmatched)
            )
            why = (
                Drop("no reward", "it has no `reward`, and no reply has an advantage") if unrewarded else why
            )
            advantages.append(math.nan if why else advantage)
            refusals += [why] if why else []
        if len(refusals) == len(advantages) and not part.held[record]:
            drops[number] = refusals[0] if refusals else Drop("nothing generated", "it has only a prompt")
        elif part.alive[record]:
            part.notes.update(f"replies of kept samples, not trained: {why.reason}" for why in refusals)
        sizes = zip(advantages, row.starts, row.ends, strict=True)
        part.targets[number] = sum(end - start for each, start, end in sizes if not math.isnan(each))
        columns["advantages"].append(advantages)
        columns["rewards"].append([math.nan if row.reward is None else row.reward] * len(advantages))
        # A file's steps are those of some earlier run. Its newest are taken to be this run's first.
        shift = 1 - newest if row.now is None else 0
        columns["policy_steps"].append([math.nan if step is None else step + shift for step in row.steps])
    part.columns = {name: pa.array(values, pa.large_list(pa.float32())) for name, values in columns.items()}
    part.drop_rows(drops)


def _filter(settings: RolloutSettings, advantage: float, age: int, unmatched: bool) -> Drop | None:
    if advantage == 0 and settings.drop_zero_advantage:
        if unmatched:
            return Drop("no baseline", "its group has no other reward; `drop_zero_advantage: false` keeps it")
        return Drop("zero advantage", "`drop_zero_advantage: false` keeps it")
    if settings.minimal_advantage is not None and advantage < settings.minimal_advantage:
        return Drop("below minimal_advantage", f"its advantage is {advantage:.4g}")
    if settings.positive_only and advantage <= 0:
        return Drop("advantage not positive", f"it is {advantage:.4g}")
    if settings.max_age is not None and age > settings.max_age:
        return Drop("too old", f"its policy is {age} steps behind")
    return None
