"""Single token sequences: takes them out of the rows of a batch, and joins them into new rows or a pass."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.causal.batch import PackedBatch
from headrace.causal.micro_batch import MicroBatch, make_micro_batch
from headrace.plugins.language.batch import IGNORE_INDEX, LanguageBatch
from headrace.store.hashing import digest

SEQUENCE_COLUMN = "sequence"
"""The column in which `join_sequences` gives each token the index of its sequence."""


class TokenSequence(NamedTuple):
    """One sequence of a batch, on the CPU."""

    ids: Tensor
    is_target: Tensor
    images: list[Path]

    def digest(self) -> str:
        header = f"{len(self.ids)} {[path.name for path in self.images]}"  # the store names files by content
        return digest(header.encode() + self.ids.numpy().tobytes() + self.is_target.numpy().tobytes())


def list_sequences(batch: PackedBatch) -> list[TokenSequence]:
    """Return the sequences of a batch, row after row."""
    joined = make_micro_batch(batch, range(len(batch["lengths"])), torch.device("cpu"))
    if joined is None:
        return []
    ids, masks = (values.split(joined.lengths) for values in (joined.input_ids, joined.weights != 0))
    return list(map(TokenSequence, ids, masks, joined.images or [[]] * len(ids)))


def join_sequences(sequences: Sequence[TokenSequence], device: torch.device) -> MicroBatch:
    """Concatenate at least one sequence."""
    lengths = [len(sequence.ids) for sequence in sequences]
    return MicroBatch(
        torch.cat([sequence.ids for sequence in sequences]).to(device),
        torch.cat([sequence.is_target for sequence in sequences]).to(device, torch.float32),
        lengths,
        {SEQUENCE_COLUMN: torch.repeat_interleave(torch.tensor(lengths)).to(device)},
        [sequence.images for sequence in sequences],
    )


def pack_rows(
    rows: Sequence[Sequence[TokenSequence]], sources: list[int], width: int, pad_token_id: int
) -> LanguageBatch:
    """Put each row's sequences end to end. The `denominator` counts only the targets of these rows."""
    ids = torch.full((len(rows), width), pad_token_id)
    positions, weights = torch.zeros_like(ids), torch.zeros(ids.shape)
    for row, sequences in enumerate(rows):
        start = 0
        for sequence in sequences:
            span = row, slice(start, start + len(sequence.ids))
            ids[span], weights[span] = sequence.ids, sequence.is_target
            positions[span] = torch.arange(len(sequence.ids))
            start += len(sequence.ids)
        positions[row, start:] = torch.arange(width - start)
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(weights == 0, IGNORE_INDEX),
        "loss_weights": weights,
        "denominator": max(int(weights.sum()), 1),
        "lengths": [[len(sequence.ids) for sequence in sequences] for sequences in rows],
        "images": [[sequence.images for sequence in sequences] for sequences in rows],
        "source": sources,
    }
