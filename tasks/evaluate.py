"""The `evaluate` task: from a model and a manifest to held-out metrics."""

import logging
from pathlib import Path

from headrace.evaluation.scoring import evaluate_cached, read_evaluation
from headrace.evaluation.serving import evaluate_server
from headrace.manifest import read_manifest
from headrace.models.server import Server
from headrace.orchestration.task import task
from headrace.scores import Metrics
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def _model_name(workspace: Workspace, manifest: StorePath, model: str | Server | None = None) -> str:
    if isinstance(model, Server):
        return model.url
    if model and model.startswith(f"{workspace.store.root}/"):
        return f"run {Path(model).parent.name}"
    return model or workspace.job.model


@task("evaluate", subject=_model_name)
def evaluate(workspace: Workspace, manifest: StorePath, model: str | Server | None = None) -> Metrics:
    """Score a model on the manifest's held-out data, unless that result is cached.

    `model` is a folder, a hub name or a server. The default is the job's base model.
    """
    if not read_manifest(manifest)[1].groups("held_out"):
        log.warning(
            "Nothing is held out, so there are no metrics. Raise `holdout`, or add a `role: eval` source."
        )
    if isinstance(model, Server):
        return read_evaluation(evaluate_server(workspace, manifest, model))
    return read_evaluation(evaluate_cached(workspace, manifest, model))
