"""Averages the trained weights with those that a run started from. docs/reference/replay.md says why."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from torch.distributed.tensor import DTensor


@contextmanager
def keep_share_of_update(module: torch.nn.Module, share: float, scratch: Path) -> Iterator[None]:
    """Take back all but a share of what the block changes in the trainable weights.

    Enter it before a checkpoint is restored. The starting weights wait on disk, and each rank has its own.
    """
    if share == 1:
        yield
        return
    scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=scratch) as file:
        for weight in _iter_weights(module):
            np.save(file, weight.float().cpu().numpy())
        yield
        file.seek(0)
        for weight in _iter_weights(module):
            weight.lerp_(torch.from_numpy(np.load(file)).to(weight), 1 - share)


def _iter_weights(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yield this rank's trainable weights. An adapter's update is a product, so one factor is enough."""
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and ".lora_A." not in name and ".lora_embedding_B." not in name:
            weight = parameter.detach()
            yield weight.to_local() if isinstance(weight, DTensor) else weight
