"""Micro-batches: some of a batch's samples, end to end, without padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from headrace.plugin import Batch


@dataclass(frozen=True)
class Samples:
    input_ids: torch.Tensor  # [tokens]
    weights: torch.Tensor  # [tokens]; 0 at each sample's first
    lengths: list[int]

    @cached_property
    def targets(self) -> torch.Tensor:
        """The places of the trained tokens. Each is predicted from the place before it."""
        return self.weights.nonzero()[:, 0]

    @property
    def position_ids(self) -> torch.Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths]).to(self.input_ids.device)

    def apart(self) -> Iterator["Samples"]:
        each = zip(self.input_ids.split(self.lengths), self.weights.split(self.lengths), strict=True)
        return (Samples(ids, weights, [len(ids)]) for ids, weights in each)


def samples_of(batch: Batch, rows: range, device: torch.device) -> Samples | None:
    """None if the rows are all fillers."""
    lengths = [length for row in rows for length in batch["lengths"][row]]
    if not lengths:
        return None
    ids, weights = (
        torch.cat([batch[key][row, : sum(batch["lengths"][row])] for row in rows]).to(device)
        for key in ("input_ids", "loss_weights")
    )
    return Samples(ids, weights, lengths)
