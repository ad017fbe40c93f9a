"""Builds chat's packed rows, and gives each token what its reply has."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from headrace.plans.batch import Batch, Collator
from headrace.plans.plan import Row
from headrace.plugins.language.collate import IGNORED

COLUMNS = ("advantages", "logprobs", "policy_steps", "rewards", "reply_ids")


def collate(mine: Sequence[Row], step: Sequence[Row], *, packed: Collator) -> Batch:
    batch = dict(packed(mine, step))
    shape = batch["input_ids"].shape
    advantages, reply_ids = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
    logprobs, policy_steps, rewards = np.full((3, *shape), np.nan, np.float32)
    replies = 0
    for number, row in enumerate(mine):
        first = 0
        listed = (row.index_values(name) for name in ("advantages", "policy_steps", "rewards"))
        for (shard, index), length, *own in zip(row.samples, batch["lengths"][number], *listed, strict=True):
            sampled = shard.tokens("logprobs", index)
            logprobs[number, first : first + len(sampled)] = sampled
            spans = (shard.tokens(name, index).tolist() for name in ("starts", "ends"))
            for advantage, made, reward, start, end in zip(*own, *spans, strict=True):
                if not math.isnan(advantage):
                    replies, span = replies + 1, (number, slice(first + start, first + end))
                    advantages[span], policy_steps[span], rewards[span] = advantage, made, reward
                    reply_ids[span] = replies
            first += length

    filtered = torch.from_numpy(reply_ids == 0)
    batch["loss_weights"][filtered], batch["labels"][filtered] = 0, IGNORED
    columns = map(torch.from_numpy, (advantages, logprobs, policy_steps, rewards, reply_ids))
    known = {name: _replies_with(step, name) for name in ("rewards", "policy_steps")}
    counts = {"replies": max(_replies_with(step, "advantages"), 1), "replies_with": known}
    return batch | dict(zip(COLUMNS, columns, strict=True)) | counts


def _replies_with(step: Sequence[Row], name: str) -> int:
    pairs = (
        pair
        for row in step
        for pair in zip(row.index_values("advantages"), row.index_values(name), strict=True)
    )
    return sum(int(np.isfinite(advantages + values).sum()) for advantages, values in pairs)
