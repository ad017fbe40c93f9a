"""Computes each reply's advantage and applies the filters, as the rollouts kind's part of `select`.

The results go into the index of a group of shards, so changing these settings rewrites no shard.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from headrace.plugin import Drop
from headrace.plugins.rollouts.alignment import MISMATCH_NOTE
from headrace.plugins.rollouts.settings import AdvantageSettings, RolloutSettings
from headrace.shards.accounting import DUPLICATE
from headrace.shards.candidates import Candidates

log = logging.getLogger(__name__)

_RELATIVE_ROUNDING = 2**-22  # two units in the last place of a float32, which a reward may have been
_ABSOLUTE_ROUNDING = 1e-12  # what is left where terms cancel, as in 0.1 + 0.2 - 0.3


class _ShardRow(msgspec.Struct):
    """The columns of a shard's row that decide its advantages. kind.py describes them."""

    reward: float | None
    group_rewards: list[float] | None
    global_step: int | None = msgspec.field(name="now")
    starts: list[int]
    ends: list[int]
    recorded_advantages: list[float | None] = msgspec.field(name="own_advantages")
    policy_steps: list[int | None] = msgspec.field(name="steps")


class Baseline:
    """The rewards of one group of rollouts, against which each reward in the group is measured."""

    def __init__(self, rewards: Sequence[float]) -> None:
        self._size = len(rewards)
        self._distinct_rewards = set(rewards)
        self._mean = fmean(rewards or [0])
        self._rounding = max(_RELATIVE_ROUNDING * max(map(abs, rewards), default=0), _ABSOLUTE_ROUNDING)
        """A difference of rewards up to this is rounding, and must not pass for a signal."""
        self._is_tied = not rewards or max(rewards) - min(rewards) <= self._rounding
        self._std = math.sqrt(fmean([(reward - self._mean) ** 2 for reward in rewards] or [0]))

    def advantage(self, reward: float, settings: AdvantageSettings) -> float | None:
        """Return the reward minus the group's mean, or None if the group has no other reward.

        `leave_one_out` takes the mean of the other n - 1 rewards, which scales the difference by n / (n - 1).
        `divide_by_std` divides the result by the standard deviation of all n.
        """
        is_member = reward in self._distinct_rewards  # a record's `group_rewards` need not include its own
        if self._size - is_member < 1:
            return None
        advantage = reward - self._mean
        if (self._is_tied and is_member) or abs(advantage) <= self._rounding / (
            1 if self._is_tied else self._size
        ):
            return 0.0
        if settings.baseline == "leave_one_out" and is_member:
            advantage *= self._size / (self._size - 1)
        if settings.divide_by_std and not self._is_tied:
            advantage /= self._std
        return advantage


def assign_advantages(settings: RolloutSettings, parts: Sequence[Candidates]) -> None:
    """Give the parts of one source their per-reply columns, and drop the rows with no reply left to train."""
    # A rollout that was dropped later, as for its length, was sampled all the same, so it counts in the mean.
    rewards_by_group: dict[bytes, list[float]] = defaultdict(list)
    for part in parts:
        for record, reward in enumerate(part.record_index.scores):
            is_duplicate = record in part.dropped and part.dropped[record].reason == DUPLICATE
            if reward is not None and not is_duplicate:
                rewards_by_group[part.record_index.split_key(record)].append(reward)
    baselines = defaultdict(
        lambda: Baseline([]), {group: Baseline(rewards) for group, rewards in rewards_by_group.items()}
    )
    newest_step = max(
        (pc.max(pc.list_flatten(part.open_shard().table["steps"])).as_py() or 0 for part in parts), default=0
    )

    counted_groups: set[bytes] = set()
    for part in parts:
        groups_without_baseline = _assign_to_part(settings, part, baselines, newest_step)
        part.notes["groups without a baseline"] += len(groups_without_baseline - counted_groups)
        counted_groups |= groups_without_baseline
    if mismatches := sum(part.notes[MISMATCH_NOTE] for part in parts):
        log.warning(
            "Tokenizer mismatch: the sampled ids of %d replies are another tokenizer's. "
            "Those replies are encoded anew, and the ids are not used.",
            mismatches,
        )


def _assign_to_part(
    settings: RolloutSettings, part: Candidates, baselines: dict[bytes, Baseline], newest_step: int
) -> set[bytes]:
    """Set one part's columns and target counts, and return the groups that needed a baseline and had none.

    Each column has a list for each row, with one value for each reply. A reply that is not trained gets the
    advantage NaN.
    """
    table = part.open_shard().table.select(_ShardRow.__struct_encode_fields__)
    rows = msgspec.convert(table.to_pylist(), list[_ShardRow])
    columns: dict[str, list[list[float]]] = {"advantages": [], "policy_steps": [], "rewards": []}
    drops: dict[int, Drop] = {}
    groups_without_baseline = set()
    for row_index, (row, record) in enumerate(zip(rows, part.records.tolist(), strict=True)):
        group = part.record_index.split_key(record)
        baseline = baselines[group] if row.group_rewards is None else Baseline(row.group_rewards)
        record_advantage = None if row.reward is None else baseline.advantage(row.reward, settings)
        current_step = newest_step if row.global_step is None else row.global_step
        is_held_out = part.is_held_out[record]

        advantages = []
        reply_drops = []
        for recorded_advantage, step in zip(row.recorded_advantages, row.policy_steps, strict=True):
            advantage = record_advantage if recorded_advantage is None else recorded_advantage
            lacks_baseline = advantage is None and row.reward is not None
            if lacks_baseline:
                groups_without_baseline.add(group)
                advantage = 0.0
            if advantage is None:
                reply_drops.append(Drop("no reward", "it has no `reward`, and no reply has an advantage"))
                advantages.append(math.nan)
                continue
            age = 0 if step is None else current_step - step
            # Evaluation chooses its own replies, so the filters pass over what is held out.
            drop = None if is_held_out else _filter_reply(settings, advantage, age, lacks_baseline)
            if drop:
                reply_drops.append(drop)
            advantages.append(math.nan if drop else advantage)

        if len(reply_drops) == len(advantages) and not is_held_out:
            drops[row_index] = (
                reply_drops[0]
                if reply_drops
                else Drop(
                    "nothing generated",
                    "it has only a prompt. To have Headrace draw the replies, add `sample: {}`",
                )
            )
        elif part.is_kept[record]:
            part.notes.update(f"replies of kept samples, not trained: {drop.reason}" for drop in reply_drops)
        replies = zip(advantages, row.starts, row.ends, strict=True)
        part.targets[row_index] = sum(end - start for value, start, end in replies if not math.isnan(value))
        columns["advantages"].append(advantages)
        columns["rewards"].append([math.nan if row.reward is None else row.reward] * len(advantages))
        # A file's steps are those of some earlier run. Its newest is taken to be this run's first, step 1.
        shift = 1 - newest_step if row.global_step is None else 0
        columns["policy_steps"].append(
            [math.nan if step is None else step + shift for step in row.policy_steps]
        )
    part.columns = {name: pa.array(values, pa.large_list(pa.float32())) for name, values in columns.items()}
    part.drop_rows(drops)
    return groups_without_baseline


def _filter_reply(settings: RolloutSettings, advantage: float, age: int, lacks_baseline: bool) -> Drop | None:
    """Return why a reply is not trained, or None if it passes every filter. `age` is in steps."""
    if drop := filter_advantage(settings, advantage, lacks_baseline):
        return drop
    if settings.max_age is not None and age > settings.max_age:
        return Drop("too old", f"its policy is {age} steps behind")
    return None


def filter_advantage(settings: AdvantageSettings, advantage: float, lacks_baseline: bool) -> Drop | None:
    """Return why a reply with this advantage is not trained, or None if it is."""
    if advantage == 0 and settings.drop_zero_advantage:
        if lacks_baseline:
            return Drop("no baseline", "its group has no other reward; `drop_zero_advantage: false` keeps it")
        return Drop("zero advantage", "`drop_zero_advantage: false` keeps it")
    if settings.minimal_advantage is not None and advantage < settings.minimal_advantage:
        return Drop("below minimal_advantage", f"its advantage is {advantage:.4g}")
    if settings.positive_only and advantage <= 0:
        return Drop("advantage not positive", f"it is {advantage:.4g}")
    return None
