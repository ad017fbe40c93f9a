"""Builds the learner and the loaders of a run from a job, a manifest and a model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from headrace.loader import load
from headrace.manifest import Split, read_manifest
from headrace.models import Model
from headrace.models.precision import pick_device
from headrace.parallel.fsdp import apply_fsdp
from headrace.parallel.ranks import Ranks
from headrace.plans.loader import Loader
from headrace.plans.seeds import derive_seed
from headrace.plugin.examples import Completion, Prompt
from headrace.plugin.learner import Learner, Scoring, Setup
from headrace.scores import Metrics, Scores
from headrace.settings.job import MIN_STEPS, Training
from headrace.store.paths import StorePath
from headrace.training.checkpoints import gather_to_main, trainable_state
from headrace.training.feed import Feed, ManifestFeed
from headrace.training.loop import fit
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class RunBuilder:
    """Builds one rank's learner and loaders, and trains or evaluates with them.

    `training` is given apart from the job, because evaluating a model or continuing from one overrides some
    of its keys. The model is loaded when `learner` is first read.
    """

    def __init__(
        self,
        workspace: Workspace,
        manifest: StorePath,
        model: Model,
        training: Training,
        *,
        may_shard: bool = True,
    ) -> None:
        self._may_shard = may_shard
        self._job = workspace.job
        self._manifest_path = manifest
        store, manifest_contents = read_manifest(manifest)
        self.setup = Setup(
            model=model,
            training=training,
            execution=self._job.execution,
            manifest=manifest_contents,
            store=store,
            folder=self._job.folder,
            device=pick_device(self._job.execution.device),
            ranks=Ranks.current(),
            find_base_model=lambda: workspace.base_model,
        )

    @cached_property
    def learner(self) -> Learner:
        """This rank's learner, with its model sharded if the job uses FSDP."""
        learner = self._create_learner(self.setup.device)
        if self._is_sharded:
            apply_fsdp(learner.layout(), self.setup.device)
        return learner

    def loader(self, split: Split, epochs: int | None = None, manifest: StorePath | None = None) -> Loader:
        """Return a loader of this rank's training rows, or of all held-out rows, which one rank evaluates."""
        ranks = self.setup.ranks if split == "train" else Ranks()
        return load(
            manifest or self._manifest_path,
            rows_per_step=self._job.training.rows_per_step,
            rank=ranks.rank,
            world_size=ranks.size,
            seed=self._job.seed,
            epochs=epochs,
            split=split,
            plugins=self._job.folder,
        )

    def manifest_feed(self) -> ManifestFeed:
        """Return the feed of the manifest's training steps, and log each source's tokens and epochs."""
        training = self._job.training
        loader = self.loader("train", training.max_epochs)
        steps = training.steps or loader.steps
        assert steps is not None
        log.info("Training for %d steps on %s.", steps, self.setup.device.type)
        for index, epochs in loader.plan.epochs_by_source(steps).items():
            source = self.setup.manifest.sources[index]
            log.info(
                f"  {source.name}: {source.tokens:,} tokens, {source.trained_tokens:,} trained, "
                f"{epochs:.3g} epochs"
            )
        if steps < MIN_STEPS and not training.steps:
            samples = sum(group.samples for group in self.setup.manifest.groups("train"))
            log.warning(_describe_few_steps(steps, samples, training))
        return ManifestFeed(loader, steps, self._job.execution.checkpoint_every)

    def fit(self, feed: Feed, folder: StorePath, evaluate: Callable[[StorePath], Metrics]) -> int:
        """Train on `feed`, resuming from the run in `folder`, and return the steps that the model has had."""
        return fit(self._job, self.setup, self.learner, feed, folder, evaluate)

    def evaluate(self, manifest: StorePath, folder: StorePath, weights: str | None, units: Scores) -> Metrics:
        """Return the learner's metrics on a manifest's held-out split. `Scoring` describes the arguments.

        The model is left in eval mode.
        """
        self.learner.module.eval()
        with torch.no_grad():
            return self.learner.evaluate(
                Scoring(self.loader("held_out", None, manifest), folder, weights, units)
            )

    def complete_prompts(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Completion]]:
        """Yield each prompt's index and greedy completion. The model is left in eval mode."""
        self.learner.module.eval()
        return self.learner.complete_prompts(prompts)

    def gather_learner(self) -> Learner | None:
        """Return a learner with the full trained model on rank 0, ready to save, and None on other ranks.

        Under FSDP this is a collective, so every rank must call it. The weights are gathered into a new,
        unsharded learner on the CPU.
        """
        ranks = self.setup.ranks
        if not self._is_sharded:
            return self.learner if ranks.is_main else None
        weights = gather_to_main(trainable_state(self.learner.module), ranks)
        if not ranks.is_main:
            return None
        learner = self._create_learner(torch.device("cpu"))
        for name, tensor in trainable_state(learner.module).items():
            tensor.copy_(weights[name])
        return learner

    @property
    def _is_sharded(self) -> bool:
        return self._may_shard and self.setup.execution.parallel == "fsdp" and self.setup.ranks.size > 1

    def _create_learner(self, device: torch.device) -> Learner:
        """Load the model, seeded so that newly initialized weights are the same on every rank and resume."""
        torch.manual_seed(derive_seed(self._job.seed, "weights"))
        objective = self._job.objective
        return objective.plugin.learner(objective.settings, replace(self.setup, device=device))


def _describe_few_steps(steps: int, samples: int, training: Training) -> str:
    per_step = samples * (training.epochs or 1) / max(steps, 1)
    cure = "Lower `train.rows_per_step`" if training.rows_per_step > 1 else "Lower `seq_len`"
    return (
        f"This run has only {steps} step{'s' * (steps != 1)}, each with about {per_step:,.0f} of the "
        f"{samples:,} samples. A model learns little in fewer than {MIN_STEPS}. "
        f"{f'{cure}, or raise' if per_step > 16 else 'Raise'} `train.epochs`."
    )
