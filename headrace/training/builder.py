"""Joins a job, a manifest and a model into a learner and its loaders."""

import logging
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
from headrace.plugin.learner import Learner, Scoring, Setup
from headrace.scores import Metrics
from headrace.settings.job import Training
from headrace.store.paths import StorePath
from headrace.training.checkpoints import on_leader, trained_weights
from headrace.training.feed import Feed, ManifestFeed
from headrace.training.loop import fit
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class RunBuilder:
    def __init__(self, workspace: Workspace, manifest: StorePath, model: Model, training: Training) -> None:
        self._job, self._manifest = workspace.job, manifest
        store, contents = read_manifest(manifest)
        execution = workspace.job.execution
        self.setup = Setup(
            model,
            training,
            execution,
            contents,
            store,
            self._job.folder,
            pick_device(execution.device),
            Ranks.current(),
        )

    @cached_property
    def learner(self) -> Learner:
        learner = self._new_learner()
        if self._sharded:
            apply_fsdp(learner.layout(), self.setup.device)
        return learner

    def finished(self) -> Learner | None:
        """All ranks call it, and the leader gets a learner that holds the whole trained model."""
        ranks = self.setup.ranks
        if not self._sharded:
            return self.learner if ranks.is_main else None
        weights = on_leader(trained_weights(self.learner.module), ranks)
        if not ranks.is_main:
            return None
        learner = self._new_learner(device=torch.device("cpu"))
        for name, tensor in trained_weights(learner.module).items():
            tensor.copy_(weights[name])
        return learner

    @property
    def _sharded(self) -> bool:
        return self.setup.execution.parallel == "fsdp" and self.setup.ranks.size > 1

    def _new_learner(self, device: torch.device | None = None) -> Learner:
        torch.manual_seed(derive_seed(self._job.seed, "weights"))
        objective = self._job.objective
        return objective.plugin.learner(
            objective.settings, replace(self.setup, device=device or self.setup.device)
        )

    def loader(self, split: Split, epochs: int | None = None) -> Loader:
        job, ranks = self._job, self.setup.ranks if split == "train" else Ranks()
        return load(
            self._manifest,
            rows_per_step=job.training.rows_per_step,
            rank=ranks.rank,
            world_size=ranks.size,
            seed=job.seed,
            epochs=epochs,
            split=split,
            plugins=job.folder,
        )

    def score(self, folder: StorePath, weights: str | None = None) -> Metrics:
        self.learner.module.eval()
        scoring = Scoring(self.loader("held_out"), folder, weights)
        with torch.no_grad():
            metrics = self.learner.evaluate(scoring)
        scoring.units.save(folder)
        return metrics

    def fit(self, feed: Feed, folder: StorePath) -> int:
        return fit(self._job, self.setup, self.learner, feed, folder, self.score)

    def planned(self) -> ManifestFeed:
        """Also says what each source holds, and how often the steps will pass over it."""
        training = self._job.training
        loader = self.loader("train", training.max_epochs)
        steps = training.steps or loader.steps
        assert steps is not None
        log.info("Training for %d steps on %s.", steps, self.setup.device.type)
        for number, epochs in loader.plan.epochs_by_source(steps).items():
            each = self.setup.manifest.sources[number]
            log.info(
                f"  {each.name}: {each.tokens:,} tokens, {each.trained_tokens:,} trained, {epochs:.3g} epochs"
            )
        return ManifestFeed(loader, steps, self._job.execution.checkpoint_every)
