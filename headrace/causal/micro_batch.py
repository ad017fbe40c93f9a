"""Micro-batches: the samples of one forward pass, end to end and without padding."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.causal.batch import PackedBatch
from headrace.causal.prefix_tree import PrefixTree, TokenKeys, partition_into_trees
from headrace.plans.batch import Batch
from headrace.store.hashing import fingerprint


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass, concatenated. A *target* is a token whose loss weight is not 0.

    The fields always hold every token of every sample. With a `tree`, the model runs on fewer tokens, which
    are the `computed_ids`.
    """

    input_ids: Tensor
    """The token ids, `[tokens]`."""
    weights: Tensor
    """The loss weight of each token, `[tokens]`. It is 0 at each sample's first token."""
    lengths: list[int]
    """The length of each sample."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """Further per-token values, `[tokens, ...]`, by batch key."""
    images: Sequence[list[Path]] = ()
    """The image files of each sample, or an empty sequence."""
    image_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """The model's keyword arguments for the images, such as `pixel_values`."""
    tree: PrefixTree | None = None
    """The samples' prefix tree, if the model is to compute their shared prefixes once."""

    @cached_property
    def target_indices(self) -> Tensor:
        """The index of each target in `input_ids`, `[targets]`."""
        return self.weights.nonzero()[:, 0]

    @property
    def computed_ids(self) -> Tensor:
        """The ids that the model runs on, `[computed tokens]`: the tree's distinct tokens, or else all."""
        return self._select_computed(self.input_ids)

    @property
    def position_ids(self) -> Tensor:
        """The position of each computed token within its sample, `[computed tokens]`."""
        positions = torch.cat([torch.arange(length) for length in self.lengths])
        return self._select_computed(positions).to(self.input_ids.device)

    @cached_property
    def predictor_indices(self) -> Tensor:
        """For each target, the index in `computed_ids` of the token before it, which predicts it."""
        previous = self.target_indices - 1
        if self.tree is None:
            return previous
        return torch.from_numpy(self.tree.inverse_indices).to(previous.device)[previous]

    def computed_images(self, image_token_id: int) -> list[Path]:
        """Return the images whose tokens are in `computed_ids`, in order. A shared image is listed once."""
        if self.tree is None:
            return [path for paths in self.images for path in paths]
        is_computed = torch.zeros(len(self.input_ids), dtype=torch.bool)
        is_computed[self.tree.first_indices] = True
        masks = (is_computed & (self.input_ids.cpu() == image_token_id)).split(self.lengths)
        return [path for paths, mask in zip(self.images, masks, strict=False) if mask.any() for path in paths]

    def unbatch(self) -> Iterator["MicroBatch"]:
        """Yield one micro-batch for each sample."""
        return (self._select_samples([index]) for index in range(len(self.lengths)))

    def cut(self, max_tokens: int, max_sample_tokens: int = sys.maxsize) -> list["MicroBatch"]:
        """Return micro-batches of at most `max_tokens`. A sample above either limit has one to itself."""
        if len(self.input_ids) <= max_tokens and max(self.lengths) <= max_sample_tokens:
            return [self]
        parts: list[list[int]] = []
        room = 0
        for index, length in enumerate(self.lengths):
            if length > min(room, max_sample_tokens):
                parts.append([])
                room = max_tokens if length <= max_sample_tokens else 0
            parts[-1].append(index)
            room -= length
        return list(map(self._select_samples, parts))

    def to_prefix_trees(self, max_tokens: int, image_token_id: int | None = None) -> list["MicroBatch"]:
        """Regroup the samples into micro-batches that each have a prefix tree.

        Each has at most `max_tokens` distinct tokens and at most as many targets, or else a single sample.
        """
        keys = [ids.numpy() for ids in self.input_ids.cpu().split(self.lengths)]
        for index, paths in enumerate(self.images):
            if paths:
                keys[index] = _keys_with_images(keys[index], paths, image_token_id)
        target_counts = [int(weights.count_nonzero()) for weights in self.weights.cpu().split(self.lengths)]
        return [
            replace(self._select_samples(indices), tree=PrefixTree.build([keys[index] for index in indices]))
            for indices in partition_into_trees(keys, target_counts, max_tokens)
        ]

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    def _select_samples(self, indices: list[int]) -> "MicroBatch":
        """Return a micro-batch of these samples in this order, without a tree or `image_inputs`."""

        def select(values: Tensor) -> Tensor:
            return torch.cat([values[self._offsets[index] : self._offsets[index + 1]] for index in indices])

        columns = {name: select(values) for name, values in self.columns.items()}
        lengths = [self.lengths[index] for index in indices]
        images = [self.images[index] for index in indices] if self.images else []
        return MicroBatch(select(self.input_ids), select(self.weights), lengths, columns, images)

    def _select_computed(self, values: Tensor) -> Tensor:
        return values[torch.from_numpy(self.tree.first_indices)] if self.tree else values


def _keys_with_images(ids: TokenKeys, paths: list[Path], image_token_id: int | None) -> TokenKeys:
    """Return a sample's ids with its first image token replaced by a negative hash.

    All images have the same token id, so ids alone would merge different pictures. The hash covers the images
    and all ids through the last image token. Two samples therefore share all of their images, or none.
    """
    image_indices = np.flatnonzero(ids == image_token_id)
    digests = " ".join(path.name for path in paths).encode()  # a file in the store is named by its content
    image_hash = fingerprint(digests + ids[: image_indices[-1] + 1].tobytes())
    keys = ids.copy()
    keys[image_indices[0]] = -1 - int.from_bytes(image_hash[:7])
    return keys


def make_micro_batch(
    batch: PackedBatch | Batch, rows: range, device: torch.device, columns: Sequence[str] = ()
) -> MicroBatch | None:
    """Concatenate the samples of some rows of a batch on `device`. Return None if all rows are fillers.

    `columns` names further per-token keys of the batch to take along.
    """
    lengths = [length for row in rows for length in batch["lengths"][row]]
    if not lengths:
        return None
    tensors: Mapping[str, Any] = batch

    def unpad(key: str) -> Tensor:
        return torch.cat([tensors[key][row, : sum(batch["lengths"][row])] for row in rows]).to(device)

    images = [paths for row in rows for paths in batch["images"][row]] if "images" in batch else []
    return MicroBatch(
        unpad("input_ids"), unpad("loss_weights"), lengths, {key: unpad(key) for key in columns}, images
    )
