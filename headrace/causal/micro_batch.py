"""Micro-batches: some of a batch's samples, end to end, without padding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from headrace.causal.prefix_tree import Keys, Tree, forest
from headrace.plans.batch import Batch
from headrace.store.hashing import fingerprint


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [tokens]
    weights: torch.Tensor  # [tokens]; 0 at each sample's first
    lengths: list[int]
    columns: Mapping[str, torch.Tensor] = field(default_factory=dict)  # [tokens] each
    images: Sequence[list[Path]] = ()
    """For each sample, or nothing."""
    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """What the model's processor made of those."""
    tree: Tree | None = None
    """If there is one, the model runs on its distinct tokens."""

    @cached_property
    def targets(self) -> torch.Tensor:
        """The places of the trained tokens. Each is predicted from the place before it."""
        return self.weights.nonzero()[:, 0]

    @property
    def computed_ids(self) -> torch.Tensor:
        return self._computed(self.input_ids)

    @property
    def position_ids(self) -> torch.Tensor:
        """Those of `computed_ids`."""
        positions = torch.cat([torch.arange(length) for length in self.lengths])
        return self._computed(positions).to(self.input_ids.device)

    @cached_property
    def predictors(self) -> torch.Tensor:
        """For each target, the place in `computed_ids` that predicts it."""
        before = self.targets - 1
        return torch.from_numpy(self.tree.places).to(before.device)[before] if self.tree else before

    def computed_images(self, image_id: int) -> list[Path]:
        if self.tree is None:
            return [path for paths in self.images for path in paths]
        fresh = torch.zeros(len(self.input_ids), dtype=torch.bool)
        fresh[self.tree.kept] = True
        each = (fresh & (self.input_ids.cpu() == image_id)).split(self.lengths)
        return [path for paths, own in zip(self.images, each, strict=False) if own.any() for path in paths]

    def apart(self) -> Iterator["MicroBatch"]:
        return (self._take([number]) for number in range(len(self.lengths)))

    def merged(self, budget: int, image_id: int | None = None) -> list["MicroBatch"]:
        """The same samples in prefix trees, each of at most `budget` distinct tokens."""
        keys = [each.numpy() for each in self.input_ids.cpu().split(self.lengths)]
        for number, paths in enumerate(self.images):
            keys[number] = _with_images(keys[number], paths, image_id) if paths else keys[number]
        targets = [int(each.count_nonzero()) for each in self.weights.cpu().split(self.lengths)]
        return [
            replace(self._take(members), tree=Tree.of([keys[number] for number in members]))
            for members in forest(keys, targets, budget)
        ]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    def _take(self, numbers: list[int]) -> "MicroBatch":
        def own(values: torch.Tensor) -> torch.Tensor:
            return torch.cat([values[self._starts[n] : self._starts[n + 1]] for n in numbers])

        columns = {name: own(values) for name, values in self.columns.items()}
        lengths, images = [self.lengths[n] for n in numbers], [self.images[n] for n in numbers if self.images]
        return MicroBatch(own(self.input_ids), own(self.weights), lengths, columns, images)

    def _computed(self, values: torch.Tensor) -> torch.Tensor:
        return values[torch.from_numpy(self.tree.kept)] if self.tree else values


def _with_images(ids: Keys, paths: list[Path], image_id: int | None) -> Keys:
    """Two samples part at their first image, unless their images and ids up to the last are equal."""
    places = np.flatnonzero(ids == image_id)
    digests = " ".join(path.name for path in paths).encode()
    keys = ids.copy()
    keys[places[0]] = -1 - int.from_bytes(fingerprint(digests + ids[: places[-1] + 1].tobytes())[:7])
    return keys


def make_micro_batch(
    batch: Batch, rows: range, device: torch.device, columns: Sequence[str] = ()
) -> MicroBatch | None:
    """None if the rows are all fillers."""
    lengths = [length for row in rows for length in batch["lengths"][row]]
    if not lengths:
        return None
    ids, weights, *others = (
        torch.cat([batch[key][row, : sum(batch["lengths"][row])] for row in rows]).to(device)
        for key in ("input_ids", "loss_weights", *columns)
    )
    images = [each for row in rows for each in batch["images"][row]] if "images" in batch else []
    return MicroBatch(ids, weights, lengths, dict(zip(columns, others, strict=True)), images)
