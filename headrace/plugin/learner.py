"""What an objective gives the training loop: a model, and the losses of a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from headrace.errors import JobError
from headrace.loader import Loader
from headrace.manifest import Manifest
from headrace.models import Model
from headrace.parallel.fsdp import FsdpLayout
from headrace.parallel.ranks import Ranks
from headrace.plugin import Batch
from headrace.scores import Scores
from headrace.settings.job import Execution, Training
from headrace.store import Store
from headrace.store.paths import StorePath

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    model: Model
    training: Training
    """For scoring a model as it is, this has no `lora` and `init: pretrained`."""
    execution: Execution
    manifest: Manifest
    store: Store
    folder: Path
    """The job file's, which relative paths start from."""
    device: torch.device
    ranks: Ranks


@dataclass(frozen=True)
class Term:
    """A term of the step's loss, already divided by the count of the whole step over all ranks."""

    loss: torch.Tensor | None
    """What to differentiate, if anything."""
    metrics: Mapping[str, float | torch.Tensor] = field(default_factory=dict)
    """Summed over terms and ranks. `loss` and `tokens` are expected."""


@dataclass(frozen=True)
class Scoring:
    held_out: Loader
    folder: StorePath
    """For files that go with the metrics, such as the score of each sample. It does not exist yet."""
    weights: str | None
    """Identifies the weights for caches, unless they are in training."""
    units: Scores = field(default_factory=Scores)
    """The learner adds each held-out unit's score, so that a gate can compare two models."""


class Learner(ABC):
    module: torch.nn.Module
    """Holds everything that is trained."""

    @abstractmethod
    def terms(self, batch: Batch) -> Iterator[Term]:
        """The loop differentiates each term before it asks for the next, which bounds the memory.

        All ranks must run equally many passes through the model: see `Ranks.lacking`.
        """

    @abstractmethod
    def evaluate(self, scoring: Scoring) -> Metrics:
        """Scores the model, on one rank. Without held-out data, the metrics are None."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the finished model. It may use the model up."""

    def layout(self) -> FsdpLayout:
        """How FSDP may divide the model."""
        return FsdpLayout(self.module)

    def publish(self, folder: Path) -> None:
        """Writes the weights as they are now, for samplers, and leaves the model as it is."""
        raise JobError("This objective cannot publish weights while it trains, so it cannot `follow`.")
