"""Builds a batch of packed rows."""

from collections.abc import Sequence

import numpy as np
import torch

from headrace.plans.plan import Row
from headrace.plugin import Batch
from headrace.plugins.language.sequences import ranges
from headrace.store import Store

IGNORED = -100


def collate(mine: Sequence[Row], step: Sequence[Row], *, store: Store, seq_len: int, pad: int) -> Batch:
    pad_ids, pad_weights = np.full(seq_len, pad, np.int64), np.zeros(seq_len, np.uint8)
    ids, weights, lengths, images = [], [], [], []
    for row in mine:
        samples = row.samples
        held = [shard.tokens("input_ids", index) for shard, index in samples]
        lengths.append([len(each) for each in held])
        images.append([[store.file(name) for name in shard.strings("images", n)] for shard, n in samples])
        room = seq_len - sum(lengths[-1])
        ids += [*held, pad_ids[:room]]
        weights += [*(shard.tokens("loss_weights", index) for shard, index in samples), pad_weights[:room]]

    shape = len(mine), seq_len
    sizes = np.array([len(each) for each in ids])
    input_ids = np.concatenate(ids, dtype=np.int64).reshape(shape)
    loss_weights = np.concatenate(weights, dtype=np.float32).reshape(shape)
    return {
        "input_ids": torch.from_numpy(input_ids),
        # Padding restarts at 0 too, so whatever finds samples by their positions keeps it apart.
        "position_ids": torch.from_numpy(ranges(np.zeros_like(sizes), sizes).reshape(shape)),
        "labels": torch.from_numpy(np.where(loss_weights != 0, input_ids, IGNORED)),
        "loss_weights": torch.from_numpy(loss_weights),
        "denominator": max(sum(row.targets for row in step), 1),  # so that a step of fillers gives no NaN
        "lengths": lengths,
        "images": images,
        "source": [row.source for row in mine],
    }
