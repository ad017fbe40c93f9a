"""Scores a saved model, in this process or on the ranks of this machine."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from headrace.errors import JobError
from headrace.evaluation.evaluator import Evaluator
from headrace.evaluation.suspects import Inquiry, SuspectFinder
from headrace.models.resolve import Model, find_model
from headrace.scores import Metrics
from headrace.settings.job import Training
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, to_store_path
from headrace.training.launch import launch
from headrace.workspace import Workspace, open_workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoringConfig:
    """What a rank needs to do its part of an evaluation. It is sent as JSON."""

    store: str
    overrides: list[str]
    job_digest: str
    manifest: str
    model: str
    revision: str | None
    training: dict[str, Any]
    """The `Training` to load the model with."""
    folder: str
    weights: str
    inquiry: dict[str, Any] | None


def score_model(
    workspace: Workspace,
    manifest: StorePath,
    model: Model,
    training: Training,
    folder: StorePath,
    weights: str,
    inquiry: Inquiry | None,
) -> Metrics:
    """Return the metrics of a model whose digest is `weights`, and save the details in `folder`.

    With an `inquiry` there are no metrics, and the details are a ranking of suspects.

    A job with several ranks scores on them if they shard the model or share the prompts. On GPUs it always
    does, so that this process takes none of the memory that the ranks will need.
    """
    from headrace.models.precision import count_devices, find_device_type  # imports torch

    job, execution = workspace.job, workspace.job.execution
    device_type = find_device_type(execution.device)
    devices = min(execution.devices, count_devices(device_type))
    can_share = devices > 1 and (execution.parallel == "fsdp" or bool(job.all_scorers))
    if not (can_share or (devices and execution.world_size > 1 and device_type == "cuda")):
        return _score(workspace, manifest, model, training, folder, weights, inquiry)
    config = ScoringConfig(
        store=str(workspace.store.root),
        overrides=list(job.overrides),
        job_digest=digest_value(job.raw_values),
        manifest=str(manifest),
        model=model.location,
        revision=model.revision,
        training=training.model_dump(mode="json"),
        folder=str(folder),
        weights=weights,
        inquiry=asdict(inquiry) if inquiry else None,
    )
    devices = devices if can_share else 1
    log.info("Scoring on %d rank%s.", devices, "s" * (devices > 1))
    one_node = replace(job, execution=execution.model_copy(update={"nodes": 1, "devices": devices}))
    metrics: Metrics = launch(one_node, {"score": asdict(config)})
    return metrics


def run_scoring_rank(config: ScoringConfig, job_file: str) -> Metrics:
    """Do one rank's part of `score_model`. Every rank returns the metrics."""
    with open_workspace(job_file, config.store, config.overrides, 1, protect_from_gc=False) as workspace:
        if digest_value(workspace.job.raw_values) != config.job_digest:
            raise JobError(f"{job_file} has changed since this command began. Run it again.")
        model = find_model(config.model, workspace.job.folder, config.revision)
        manifest, folder = to_store_path(config.manifest), to_store_path(config.folder)
        training, inquiry = (
            Training.model_validate(config.training),
            config.inquiry and Inquiry(**config.inquiry),
        )
        return _score(workspace, manifest, model, training, folder, config.weights, inquiry or None)


def _score(
    workspace: Workspace,
    manifest: StorePath,
    model: Model,
    training: Training,
    folder: StorePath,
    weights: str,
    inquiry: Inquiry | None,
) -> Metrics:
    from headrace.models.lifetime import release_memory  # imports torch
    from headrace.training.builder import RunBuilder
    from headrace.training.step import explain_out_of_memory

    release_memory()
    with explain_out_of_memory(f"Scoring {model.name}"):
        builder = RunBuilder(workspace, manifest, model, training, "infer")
        scorer = (
            SuspectFinder(workspace, builder, manifest, inquiry)
            if inquiry
            else Evaluator(workspace, builder, manifest)
        )
        metrics = scorer.evaluate(folder, weights)
    del builder, scorer
    release_memory()
    return metrics
