"""Builds chat's packed rows, and gives each token what its reply has."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from headrace.plans.plan import Row
from headrace.plugin import Batch, Collator
from headrace.plugins.language.collate import IGNORED

COLUMNS = ("advantages", "logprobs", "policy_steps", "rewards", "reply_ids")


def collate(mine: Sequence[Row], step: Sequence[Row], *, packed: Collator) -> Batch:
    batch = packed(mine, step)
    shape = batch["input_ids"].shape
    advantages, reply_ids = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
    logprobs, policy_steps, rewards = np.full((3, *shape), np.nan, np.float32)
    replies = 0
    for number, row in enumerate(mine):
        first = 0
        listed = row.samples, batch["lengths"][number], row.listed("advantages"), row.listed("policy_steps")
        for (shard, index), length, own_advantages, own_steps in zip(*listed, strict=True):
            sampled, reward = shard.tokens("logprobs", index), shard.table["reward"][index].as_py()
            logprobs[number, first : first + len(sampled)] = sampled
            spans = (shard.tokens(name, index).tolist() for name in ("starts", "ends"))
            for advantage, made, start, end in zip(own_advantages.tolist(), own_steps, *spans, strict=True):
                if not math.isnan(advantage):
                    replies, span = replies + 1, (number, slice(first + start, first + end))
                    advantages[span], policy_steps[span], reply_ids[span] = advantage, made, replies
                    rewards[span] = math.nan if reward is None else reward
            first += length

    filtered = torch.from_numpy(reply_ids == 0)
    batch["loss_weights"][filtered], batch["labels"][filtered] = 0, IGNORED
    columns = map(torch.from_numpy, (advantages, logprobs, policy_steps, rewards, reply_ids))
    total = sum(int(np.isfinite(each).sum()) for row in step for each in row.listed("advantages"))
    return batch | dict(zip(COLUMNS, columns, strict=True)) | {"replies": total}
