"""Builds a music batch: packed rows of event tokens, with their channels and each sample's description."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from headrace.causal.batch import PackedBatch
from headrace.plans.batch import Collator
from headrace.plans.plan import Row
from headrace.plugins.music.vocabulary import CHANNEL_SIZES, NUM_STATE_CHANNELS


class MusicBatch(PackedBatch):
    """One rank's rows of a step. Each row holds samples end to end, and is padded to `seq_len`."""

    position_ids: torch.Tensor
    """Positions, which restart at 0 for each sample and for the padding. `[rows, seq_len]`, int64."""
    labels: torch.Tensor
    """`input_ids`, not shifted, with -100 at each token that is not trained. `[rows, seq_len]`, int64."""
    source: list[int]
    """The index of each row's source in the manifest, or -1 for a filler. `[rows]`."""
    ids: list[list[str]]
    """The id of the example that each sample was cut from. `[rows][samples]`."""
    hashes: list[list[str]]
    """A digest of each sample's tokens, channels and description. `[rows][samples]`."""
    descriptions: list[list[str]]
    """The text of each sample's description. `[rows][samples]`."""
    description_ids: list[list[list[int]]]
    """Each description as the text encoder's token ids. `[rows][samples][description tokens]`."""
    channels: torch.Tensor
    """The model's input: `input_ids`, and then the eight state channels. `[rows, seq_len, 9]`, int64."""
    trained_tokens: int
    """The number of trained tokens in this rank's rows."""
    fill: float
    """The fraction of this rank's positions that are not padding."""


def collate(local_rows: Sequence[Row], global_rows: Sequence[Row], *, collate_tokens: Collator) -> MusicBatch:
    """Build the batch of this rank's rows. `collate_tokens` is the language collator, which packs them."""
    packed = collate_tokens(local_rows, global_rows)
    num_rows, seq_len = packed["input_ids"].shape
    samples_by_row = [row.samples for row in local_rows]

    channels = np.zeros((num_rows, seq_len, len(CHANNEL_SIZES)), np.int64)
    channels[..., 0] = packed["input_ids"].numpy()
    for row_channels, samples in zip(channels, samples_by_row, strict=True):
        if samples:
            flat_states = np.concatenate([shard.tokens("channels", index) for shard, index in samples])
            states = flat_states.reshape(-1, NUM_STATE_CHANNELS)
            row_channels[: len(states), 1:] = states

    def read_column(name: str) -> list[list[Any]]:
        return [[shard.value(name, index) for shard, index in samples] for samples in samples_by_row]

    return {
        "input_ids": packed["input_ids"],
        "position_ids": packed["position_ids"],
        "labels": packed["labels"],
        "loss_weights": packed["loss_weights"],
        "denominator": packed["denominator"],
        "lengths": packed["lengths"],
        "source": packed["source"],
        "ids": read_column("id"),
        "hashes": read_column("hash"),
        "descriptions": read_column("description"),
        "description_ids": read_column("description_ids"),
        "channels": torch.from_numpy(channels),
        "trained_tokens": sum(row.targets for row in local_rows),
        "fill": sum(map(sum, packed["lengths"])) / (num_rows * seq_len),
    }
