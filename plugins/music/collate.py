"""Builds packed rows, with all nine channels and each sample's description."""

from collections.abc import Sequence

import numpy as np
import torch

from headrace.plans.batch import Batch, Collator
from headrace.plans.plan import Row
from headrace.plugins.music.vocabulary import CHANNELS

_TEXTS = {"ids": "id", "hashes": "hash", "descriptions": "description", "description_ids": "description_ids"}


def collate(mine: Sequence[Row], step: Sequence[Row], *, packed: Collator) -> Batch:
    batch = dict(packed(mine, step))
    del batch["images"]
    samples, seq_len = [row.samples for row in mine], batch["input_ids"].shape[1]
    channels = np.zeros((len(mine), seq_len, len(CHANNELS)), np.int64)
    channels[..., 0] = batch["input_ids"].numpy()
    for row, own in zip(channels, samples, strict=True):
        if own:
            states = np.concatenate([shard.tokens("channels", index) for shard, index in own]).reshape(-1, 8)
            row[: len(states), 1:] = states
    listed = {
        key: [[shard.value(name, n) for shard, n in own] for own in samples] for key, name in _TEXTS.items()
    }
    fill = sum(map(sum, batch["lengths"])) / (len(mine) * seq_len)
    return (
        batch
        | listed
        | {
            "channels": torch.from_numpy(channels),
            "trained_tokens": sum(r.targets for r in mine),
            "fill": fill,
        }
    )
