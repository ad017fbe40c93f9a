"""Builds the learner and the loaders of a run from a job, a manifest and a model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import torch

from headrace.loader import load
from headrace.manifest import Split, read_manifest
from headrace.models import Model
from headrace.models.lifetime import release_memory
from headrace.models.loading import Purpose
from headrace.models.passes import Passes
from headrace.models.precision import choose_precision, pick_device
from headrace.models.rounding import choose_move
from headrace.parallel.fsdp import apply_fsdp, run_on_main
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plans.loader import Loader
from headrace.plans.seeds import derive_seed
from headrace.plugin.examples import Completion, Prompt
from headrace.plugin.learner import Learner, Scoring, Setup
from headrace.scores import Metrics, Scores
from headrace.settings.job import MIN_STEPS, Training
from headrace.store.paths import StorePath
from headrace.training.averaging import keep_share_of_update
from headrace.training.checkpoints import gather_to_main, replace_trainable, trainable_state
from headrace.training.feed import Feed, ManifestFeed
from headrace.training.loop import fit
from headrace.training.planning import plan_memory
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

T = TypeVar("T")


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
        purpose: Purpose = "train",
    ) -> None:
        self._job = workspace.job
        execution, ranks = self._job.execution, Ranks.current()
        device = torch.device("cpu") if purpose == "save" else pick_device(execution.device)
        changes: dict[str, object] = {"precision": choose_precision(training.precision, device.type)}
        training = training.model_copy(update=changes | ({"lora": None} if purpose == "infer" else {}))
        self._manifest_path = manifest
        store, manifest_contents = read_manifest(manifest)
        self.setup = Setup(
            model=model,
            training=training,
            execution=execution,
            manifest=manifest_contents,
            store=store,
            folder=self._job.folder,
            device=device,
            ranks=ranks,
            find_base_model=lambda: workspace.base_model,
            find_named_reference=lambda: workspace.job.reference_model,
            purpose=purpose,
            is_sharded=execution.parallel == "fsdp" and ranks.size > 1,
        )
        if purpose == "train":
            self.setup = replace(self.setup, passes=self._plan_passes())

    @cached_property
    def learner(self) -> Learner:
        """This rank's learner, with its model sharded if the job uses FSDP."""
        learner = self._create_learner(self.setup)
        if self.setup.is_sharded:
            is_loaded = self.setup.training.init == "pretrained"
            move = choose_move(self.setup.model) if is_loaded else torch.Tensor.to
            apply_fsdp(learner.layout(), self.setup.device, move)
        return learner

    @property
    def replicas(self) -> Ranks:
        """The ranks that can each run the model. Under FSDP that is rank 0 alone, with the others' help."""
        return Ranks() if self.setup.is_sharded else self.setup.ranks

    def run_on_replicas(self, function: Callable[[], T]) -> T | None:
        """Call `function`, which may evaluate the model, on each of `replicas`. This is a collective."""
        return run_on_main(self.learner.layout(), function) if self.setup.is_sharded else function()

    def loader(
        self,
        split: Split,
        epochs: int | None = None,
        manifest: StorePath | None = None,
        ranks: Ranks | None = None,
    ) -> Loader:
        """Return a loader of this rank's training rows, or of all held-out rows, which one rank evaluates."""
        ranks = ranks or (self.setup.ranks if split == "train" else Ranks())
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
        """Return the feed of the manifest's training steps."""

        def iter_first_epoch() -> Iterator[Batch]:  # only a learner with a reference opens it
            yield from self.loader("train", 1, ranks=Ranks())

        return ManifestFeed(*self.plan_steps(), self._job.execution.checkpoint_every, iter_first_epoch())

    def plan_steps(self) -> tuple[Loader, int]:
        """Return this rank's loader and the run's steps, and log each source's tokens and epochs."""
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
        return loader, steps

    def fit(self, feed: Feed, folder: StorePath, evaluate: Callable[[StorePath], Metrics]) -> int:
        """Train on `feed`, resuming from the run in `folder`, and return the steps that the model has had."""
        choice = self.setup.manifest.choice
        training = self._job.training
        share = choice.update_share if choice else (training.replay is None and training.update_share) or 1
        if share < 1:
            log.info("The model will keep %.0f%% of this run's update, so that it forgets less.", 100 * share)
        with keep_share_of_update(self.learner.module, share, self.setup.store.scratch):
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

    def learner_to_save(self) -> Learner | None:
        """Return a learner with the whole trained model on rank 0, and None on other ranks. Training is over.

        This is a collective. If training has sharded, rounded or quantized the weights, the learner is a new
        one on the CPU, whose other weights are mapped from the files of the base model.
        """
        setup = self.setup
        if not (setup.is_sharded or setup.has_narrow_weights):
            return self.learner if setup.ranks.is_main else None
        weights = gather_to_main(trainable_state(self.learner.module), setup.ranks, setup.store.scratch)
        del self.learner
        release_memory()
        if not setup.ranks.is_main:
            return None
        learner = self._create_learner(
            replace(setup, device=torch.device("cpu"), purpose="save", is_sharded=False)
        )
        replace_trainable(learner.module, weights)
        return learner

    def _plan_passes(self) -> Passes:
        setup, execution = self.setup, self.setup.execution
        plan = plan_memory(self._job, setup.model, setup.training, setup.device.type)
        if plan is None:
            tokens = (execution.micro_rows or 0) * setup.manifest.capacity or Passes.tokens
            return Passes(tokens, 0 if execution.activation_checkpointing else None, execution.may_checkpoint)
        if not plan.fits:
            log.warning(
                "This run may need %.1f GiB, and has %.1f. `headrace plan` shows the settings that fit.",
                *(size / 2**30 for size in (plan.peak_bytes, plan.capacity)),
            )
        return plan.passes

    def _create_learner(self, setup: Setup) -> Learner:
        """Load the model, seeded so that newly initialized weights are the same on every rank and resume."""
        torch.manual_seed(derive_seed(self._job.seed, "weights"))
        objective = self._job.objective
        return objective.plugin.learner(objective.settings, setup)


def _describe_few_steps(steps: int, samples: int, training: Training) -> str:
    per_step = samples * (training.epochs or 1) / max(steps, 1)
    cure = "Lower `train.rows_per_step`" if training.rows_per_step > 1 else "Lower `seq_len`"
    return (
        f"This run has only {steps} step{'s' * (steps != 1)}, each with about {per_step:,.0f} of the "
        f"{samples:,} samples. A model learns little in fewer than {MIN_STEPS}. "
        f"{f'{cure}, or raise' if per_step > 16 else 'Raise'} `train.epochs`."
    )
