"""Scores a model on a manifest's held-out data, once for each pair of them."""

import logging
from pathlib import Path
from typing import Any

from headrace.digests import digest_value
from headrace.manifest import read_manifest
from headrace.models import find_model
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_VERSION = 1


def evaluate(workspace: Workspace, manifest: Path, model: str | None = None) -> dict[str, Any]:
    """`model` is a folder or a hub name. The default is the model that the job's training starts from."""
    job, store = workspace.job, workspace.store
    scored = find_model(model, Path.cwd()) if model else workspace.base_model
    init = "pretrained" if model else job.training.init
    contents = read_manifest(manifest)[1]
    if not contents.groups("held_out"):
        log.warning(
            "Nothing is held out, so there are no metrics. Raise `holdout`, or add a `role: eval` source."
        )

    data = contents.recipes, [(source.name, source.held_out) for source in contents.sources]
    weights = scored.identity, job.seed if init == "random" else None
    key = digest_value("evaluate", _VERSION, data, weights, job.objective.code, job.objective.values)
    metrics = store.recall(key, dict[str, Any])
    if metrics is None:
        from headrace.training.assembly import Assembly  # pool workers must not pay for torch

        training = job.training.model_copy(update={"lora": None, "init": init})
        metrics = Assembly(workspace, manifest, scored, training).score()
        store.remember(key, metrics)
    return metrics
