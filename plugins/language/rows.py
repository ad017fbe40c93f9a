"""Builds a `LanguageBatch` from sequences that no shard holds as they are."""

from collections.abc import Sequence

import torch

from headrace.plugins.language.batch import IGNORE_INDEX, LanguageBatch
from headrace.plugins.language.logprobs import TokenSequence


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
