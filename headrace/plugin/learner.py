"""The contract of a learner, which holds a model and computes its losses for the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

import torch
from typing_extensions import TypeVar

from headrace.errors import JobError
from headrace.manifest import Manifest
from headrace.models import Model
from headrace.models.loading import LoadOptions, Purpose
from headrace.models.passes import Passes
from headrace.models.precision import DTYPES, choose_precision
from headrace.models.quantization import is_stored_in_4_bits
from headrace.parallel.fsdp import FsdpLayout
from headrace.parallel.ranks import Ranks
from headrace.plans.loader import Loader
from headrace.plugin.examples import Completion, Prompt
from headrace.plugin.sampling import Draw
from headrace.scores import Metrics, Scores
from headrace.settings.job import Execution, Training
from headrace.store import Store
from headrace.store.paths import StorePath

BatchT = TypeVar("BatchT", default=Any)


@dataclass(frozen=True)
class Setup:
    """What `Objective.learner` is given to build a learner from."""

    model: Model
    """The model to load: the job's, the one that the run continues from, or the one to evaluate."""
    training: Training
    """The keys under `train` that decide the result. For evaluation, `lora` is None. `precision` is that of
    the run: `fp32`, `bf16` or `fp16`."""
    execution: Execution
    """The keys under `train` that only decide how the work is done, such as `micro_rows`."""
    manifest: Manifest
    """The prepared data, with the recipes that it was tokenized by."""
    store: Store
    """The store that holds the manifest's objects."""
    folder: Path
    """The job file's folder, which relative paths start from."""
    device: torch.device
    """The device to put the model on."""
    ranks: Ranks
    """This process's rank, and the number of ranks."""
    find_base_model: Callable[[], Model] | None = None
    """Returns the job's `model`, which the data was prepared for. It may ask the hub."""
    purpose: Purpose = "train"
    """What the model is loaded for. This and the members below are for built-in learners only."""
    is_sharded: bool = False
    """Whether FSDP will shard the model."""
    passes: Passes = field(default_factory=Passes)
    """The limits to cut each step by. They shrink if memory runs out."""
    find_named_reference: Callable[[], Model | None] = lambda: None
    """Returns the model that `train.reference` names, if any."""

    @property
    def load_options(self) -> LoadOptions:
        """The options with which `load_model` loads the model."""
        training = self.training
        return LoadOptions(
            self.device,
            DTYPES[choose_precision(training.precision, self.device.type)],
            self.purpose,
            training.init,
            has_adapter=bool(training.lora),
            quantize=bool(training.quantize),
            is_sharded=self.is_sharded,
        )

    @property
    def base_model(self) -> Model:
        """The job's `model`, from which `model` descends if the run continues from another."""
        return self.find_base_model() if self.find_base_model else self.model

    @property
    def has_narrow_weights(self) -> bool:
        """Whether training holds the frozen weights in less than fp32, which a merge must not use."""
        training = self.training
        is_quantized = training.quantize or is_stored_in_4_bits(self.model)
        return bool(training.lora and (training.precision not in (None, "fp32") or is_quantized))


@dataclass(frozen=True)
class Term:
    """One summand of a step's loss, such as that of a micro-batch.

    Gradients are summed over terms and ranks, never averaged. So a term must already be divided by the
    count of the whole step over all ranks, which the collator knows.
    """

    loss: torch.Tensor | None
    """The scalar to backpropagate, or None for a term that only reports metrics."""
    metrics: Mapping[str, float | torch.Tensor] = field(default_factory=dict)
    """Detached values for the log, summed over terms and ranks. A step must report `loss` and `tokens`."""
    gradients: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    """Tensors to backpropagate from, each with the gradient that earlier terms have left for it. Unlike
    `loss`, these are not scaled again in fp16. For built-in learners only."""


@dataclass(frozen=True)
class Scoring:
    """What `Learner.evaluate` is given: the held-out data, and the places for its detailed results."""

    held_out: Loader
    """One ordered pass over the held-out batches. It is empty if nothing is held out."""
    folder: StorePath
    """The folder for files that go with the metrics, such as generated replies. It does not exist yet."""
    weights: str | None
    """A digest of the weights, for cache keys, or None in the middle of training."""
    units: Scores = field(default_factory=Scores)
    """Where the learner adds the score of each held-out record or query, which the gate compares."""


class Learner(ABC, Generic[BatchT]):
    """Holds a model, and computes its losses and metrics.

    A subclass sets `module`, and implements `terms`, `evaluate` and `save`. The engine does the rest: the
    optimizer and its schedule, gradient clipping, seeding, checkpoints, and summing gradients over ranks.
    tests/releases/points.py has a complete example.
    """

    module: torch.nn.Module
    """Holds all parameters. Those that require a gradient are optimized and checkpointed."""

    @abstractmethod
    def terms(self, batch: BatchT) -> Iterator[Term]:
        """Yield the loss of one step as a sum of terms.

        The loop backpropagates each term before it asks for the next, which bounds the memory. Under FSDP,
        all ranks must run equally many passes through the model: see `Ranks.lacking`.
        """

    @abstractmethod
    def evaluate(self, scoring: Scoring) -> Metrics:
        """Return the model's held-out metrics as JSON values, or None for each if nothing is held out.

        It runs on one rank, in eval mode and without gradients. For each metric in `Objective.metrics`, it
        must also add the score of each unit to `scoring.units`.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the trained model to an empty folder, in a form that `Objective.learner` can load again.

        The learner is not used afterwards, so this may change the model, for instance to merge an adapter.
        """

    def publish(self, folder: Path) -> None:
        """Write the current weights for samplers, without changing the model. Only `follow` needs this."""
        raise JobError("This objective cannot publish weights while it trains, so it cannot `follow`.")

    def complete_prompts(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Completion]]:
        """Yield each prompt's index and greedy completion, in any order. Built-in learners only."""
        raise JobError("scorers: this objective's model cannot generate replies.")

    def sample_replies(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], temperature: float
    ) -> list[Draw]:
        """Draw one reply to each prompt, which depends only on its own seed. Built-in learners only."""
        raise JobError("sample: this objective's model cannot draw replies.")

    def prepare_run(self, batches: Iterable[BatchT]) -> None:
        """Look ahead at the batches of all ranks, if they are known. Built-in learners only.

        All ranks call this while the model has its starting weights, also if the run then resumes.
        """
        return

    def prepare_round(self, batches: Iterable[BatchT]) -> None:
        """Look ahead at this rank's batches of the round that begins. Built-in learners only."""
        return

    def layout(self) -> FsdpLayout:
        """Return how FSDP may shard the model. Built-in learners only."""
        return FsdpLayout(self.module)
