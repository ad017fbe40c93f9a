"""Chooses the precision that a trained model is saved in, and converts its weights.

Rounding to half precision does two things. It adds noise, as it did to the base model, which does little
harm. And it takes back the changes that are smaller than the gap between two numbers, which undoes training.
The second is measured here, as the part of the rounding error that points against the update.

One rule also lets small updates add up under `start_from: current`. While their sum is too small to survive,
rounding would take back each night's share of it, so the model stays in fp32.
"""

import logging
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from headrace.models.loading import inspect_weights
from headrace.models.placement import spill
from headrace.models.precision import DTYPES, PRECISIONS
from headrace.models.resolve import Model
from headrace.models.rounding import move_stochastically
from headrace.settings.job import Training

log = logging.getLogger(__name__)

MAX_LOST_SHARE = 0.1

_CHUNK_LENGTH = 1 << 22


class SavedPrecision:
    """Is shown each trained weight with `add_update`, and then converts the model with `convert`."""

    def __init__(self, training: Training, base: Model) -> None:
        self._is_required = training.save_precision is not None
        if training.save_precision:
            self._dtype = DTYPES[training.save_precision]
        else:
            self._dtype = torch.float32 if training.init == "random" else inspect_weights(base)[0]
        self.needs_updates = self._dtype != torch.float32 and training.init == "pretrained"
        self._squared_update = self._taken_back = self._lost_since_base = 0.0

    def add_update(self, before: Tensor, after: Tensor) -> None:
        """Count how much of one weight's change would be lost."""
        for old, new in _split_in_pairs(before, after) if self.needs_updates else ():
            new = new.float()
            update = new - old.to(new)
            self._squared_update += float(update @ update)
            self._taken_back += float((new - new.to(self._dtype)) @ update)

    def add_model(self, start: nn.Module, trained: nn.Module) -> None:
        """Call `add_update` for each weight of a model that was trained whole, new embeddings aside."""
        before = dict(start.named_parameters())
        for name, after in trained.named_parameters():
            self.add_update(before[name].data, after.data[: len(before[name])] if after.ndim else after.data)

    def add_earlier_runs(self, start: Model, load_base: Callable[[], nn.Module], trained: nn.Module) -> None:
        """If earlier runs have kept their updates in fp32, count those too: they may be in other weights."""
        if self.needs_updates and inspect_weights(start)[0].itemsize > self._dtype.itemsize:
            since_base = copy(self)
            since_base._squared_update = since_base._taken_back = 0.0
            since_base.add_model(load_base(), trained)
            self._lost_since_base = since_base._lost

    @property
    def _lost(self) -> float:
        return abs(self._taken_back) / self._squared_update if self._squared_update else 0.0

    def convert(self, model: nn.Module, folder: Path, *, has_whole_adapter: bool = False) -> None:
        """Convert the weights in place. The results are backed by nameless files in `folder`.

        `has_whole_adapter` says that the base model with the saved adapter is the trained model.
        """
        lost = max(self._lost, self._lost_since_base)
        dtype, name, is_lossy = self._dtype, PRECISIONS[self._dtype], not lost <= MAX_LOST_SHARE
        loss = f"rounding it to {name} loses {min(1, lost):.0%} of what training has changed"
        if is_lossy and self._is_required:
            log.warning(
                f"The model is rounded stochastically, which keeps its update on average. Simply {loss}."
            )
        elif is_lossy:
            dtype = torch.float32
            cure = ", or as the base model with the adapter in its folder" * has_whole_adapter
            log.warning(
                f"The model is saved in fp32, since {loss}. Loading it in {name} elsewhere loses as much: "
                f"serve it in fp32{cure}."
            )
        # With the same noise each night, the same weights would always move, and the others never.
        seed = hash(self._squared_update)
        for weight in model.parameters():
            if weight.dtype != dtype and is_lossy and self._is_required:
                weight.data = spill(move_stochastically(weight.data, weight.device, dtype, seed), folder)
            elif weight.dtype != dtype:
                weight.data = spill(weight.data.to(dtype), folder)


def _split_in_pairs(first: Tensor, second: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(*(each.reshape(-1).split(_CHUNK_LENGTH) for each in (first, second)), strict=True)
