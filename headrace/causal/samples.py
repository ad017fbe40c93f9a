"""Micro-batches: some of a batch's samples, end to end, without padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch

from headrace.plugin import Batch


@dataclass(frozen=True)
class Samples:
    input_ids: torch.Tensor  # [tokens]
    weights: torch.Tensor  # [tokens]; 0 at each sample's first
    lengths: list[int]
    columns: Mapping[str, torch.Tensor] = field(default_factory=dict)  # [tokens] each
    images: Sequence[list[Path]] = ()
    """For each sample, or nothing."""
    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """What the model's processor made of those."""

    @cached_property
    def targets(self) -> torch.Tensor:
        """The places of the trained tokens. Each is predicted from the place before it."""
        return self.weights.nonzero()[:, 0]

    @property
    def position_ids(self) -> torch.Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths]).to(self.input_ids.device)

    def apart(self) -> Iterator["Samples"]:
        for number, end in enumerate(accumulate(self.lengths)):
            own = slice(end - self.lengths[number], end)
            columns = {name: values[own] for name, values in self.columns.items()}
            images = self.images[number : number + 1]
            yield Samples(self.input_ids[own], self.weights[own], [self.lengths[number]], columns, images)


def samples_of(
    batch: Batch, rows: range, device: torch.device, columns: Sequence[str] = ()
) -> Samples | None:
    """None if the rows are all fillers."""
    lengths = [length for row in rows for length in batch["lengths"][row]]
    if not lengths:
        return None
    ids, weights, *others = (
        torch.cat([batch[key][row, : sum(batch["lengths"][row])] for row in rows]).to(device)
        for key in ("input_ids", "loss_weights", *columns)
    )
    images = [each for row in rows for each in batch["images"][row]] if "images" in batch else []
    return Samples(ids, weights, lengths, dict(zip(columns, others, strict=True)), images)
