"""Builds a batch of packed rows."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.plans.plan import Row
from headrace.plugin import Batch
from headrace.store import Store

IGNORED = -100


def collate(mine: Sequence[Row], step: Sequence[Row], *, store: Store, seq_len: int, pad: int) -> Batch:
    pad_ids, pad_weights, counting = _constants(seq_len, pad)
    ids, weights, lengths, images = [], [], [], []
    for row in mine:
        samples = row.samples
        held = [shard.tokens("input_ids", index) for shard, index in samples]
        lengths.append(list(map(len, held)))
        images.append([list(map(store.file, shard.strings("images", n))) for shard, n in samples])
        room = seq_len - sum(lengths[-1])
        ids += [*held, pad_ids[:room]]
        weights += [shard.tokens("loss_weights", index) for shard, index in samples]
        weights.append(pad_weights[:room])

    # Joined in their narrow types, and widened in one pass.
    shape = len(mine), seq_len
    input_ids, narrow = np.concatenate(ids).astype(np.int64), np.concatenate(weights)
    # Padding restarts at 0 too, so whatever finds samples by their positions keeps it apart.
    positions = np.concatenate([counting[: len(each)] for each in ids])
    return {
        "input_ids": torch.from_numpy(input_ids.reshape(shape)),
        "position_ids": torch.from_numpy(positions.reshape(shape)),
        "labels": torch.from_numpy(np.where(narrow != 0, input_ids, IGNORED).reshape(shape)),
        "loss_weights": torch.from_numpy(narrow.astype(np.float32, copy=False).reshape(shape)),
        "denominator": max(sum(row.targets for row in step), 1),  # so that a step of fillers gives no NaN
        "lengths": lengths,
        "images": images,
        "source": [row.source for row in mine],
    }


@cache
def _constants(seq_len: int, pad: int) -> tuple[NDArray[Any], NDArray[np.uint8], NDArray[np.int64]]:
    padding = np.full(seq_len, pad, np.promote_types(np.min_scalar_type(pad), np.uint16))
    return padding, np.zeros(seq_len, np.uint8), np.arange(seq_len, dtype=np.int64)
