"""The collator that builds a `RolloutBatch`."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from headrace.plans.batch import Collator
from headrace.plans.plan import Row
from headrace.plugins.language.batch import IGNORE_INDEX, LanguageBatch
from headrace.plugins.rollouts.batch import RolloutBatch


def collate(local_rows: Sequence[Row], global_rows: Sequence[Row], *, collate_chat: Collator) -> RolloutBatch:
    """Build the chat batch of this rank's rows, and give each token the values of its reply.

    The per-reply values come from the group's index, where a NaN advantage marks a filtered reply.
    """
    batch = cast(LanguageBatch, collate_chat(local_rows, global_rows))
    shape = batch["input_ids"].shape
    advantages = np.zeros(shape, np.float32)
    reply_ids = np.zeros(shape, np.int64)
    logprobs, policy_steps, rewards = np.full((3, *shape), np.nan, np.float32)
    reply_id = 0
    for row_index, row in enumerate(local_rows):
        offset = 0  # of the sample in the row
        columns = (row.index_values(name) for name in ("advantages", "policy_steps", "rewards"))
        samples = zip(row.samples, batch["lengths"][row_index], *columns, strict=True)
        for (shard, index), length, *reply_values in samples:
            sampler_logprobs = shard.tokens("logprobs", index)
            logprobs[row_index, offset : offset + len(sampler_logprobs)] = sampler_logprobs
            bounds = (shard.tokens(name, index).tolist() for name in ("starts", "ends"))
            for advantage, policy_step, reward, start, end in zip(*reply_values, *bounds, strict=True):
                if not math.isnan(advantage):
                    reply_id += 1
                    span = row_index, slice(offset + start, offset + end)
                    advantages[span] = advantage
                    policy_steps[span] = policy_step
                    rewards[span] = reward
                    reply_ids[span] = reply_id
            offset += length

    is_context = torch.from_numpy(reply_ids == 0)
    batch["loss_weights"][is_context] = 0
    batch["labels"][is_context] = IGNORE_INDEX
    return {
        **batch,  # type: ignore[typeddict-item]  # a chat batch has none of the optional keys
        "advantages": torch.from_numpy(advantages),
        "logprobs": torch.from_numpy(logprobs),
        "policy_steps": torch.from_numpy(policy_steps),
        "rewards": torch.from_numpy(rewards),
        "reply_ids": torch.from_numpy(reply_ids),
        "replies": max(_count_replies_with(global_rows, "advantages"), 1),
        "replies_with": {
            "rewards": _count_replies_with(global_rows, "rewards"),
            "policy_steps": _count_replies_with(global_rows, "policy_steps"),
        },
    }


def _count_replies_with(rows: Sequence[Row], column: str) -> int:
    """Count the trained replies whose value in a column of the index is known."""
    return sum(
        int(np.isfinite(advantages + values).sum())
        for row in rows
        for advantages, values in zip(row.index_values("advantages"), row.index_values(column), strict=True)
    )
