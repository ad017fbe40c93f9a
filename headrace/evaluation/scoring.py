"""Scores a model on a manifest's held-out data, and caches the result in the store's `evaluations` folder."""

import json
from pathlib import Path
from typing import Any, TypedDict

from headrace import scores
from headrace.manifest import read_manifest
from headrace.models.resolve import find_model
from headrace.runs.unfinished import UnfinishedRun
from headrace.scores import Metrics
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, touch, write_file
from headrace.store.versions import check_format
from headrace.workspace import Workspace

FORMAT = 1

_METRICS_FILE = "metrics.json"


class EvaluationFile(TypedDict):
    """The content of an evaluation's metrics.json. It is written last, so it marks the folder as complete."""

    format: int
    model: str
    """The model's folder or hub name."""
    manifest: str
    """The manifest's digest. Garbage collection keeps the evaluation as long as it keeps that manifest."""
    metrics: dict[str, Any]


def read_evaluation(folder: StorePath) -> Metrics:
    """Return an evaluation's metrics. If it saved details, such as replies, `files` names their folder."""
    evaluation: EvaluationFile = json.loads((folder / _METRICS_FILE).read_bytes())
    check_format(str(folder), evaluation["format"], FORMAT)
    metrics = evaluation["metrics"]
    if any(path.name not in (_METRICS_FILE, scores.SCORES_FILE) for path in folder.glob("[!.]*")):
        metrics["files"] = str(folder)
    return metrics


def evaluate_cached(workspace: Workspace, manifest: StorePath, model_name: str | None) -> StorePath:
    """Score a model unless the result is cached, and return the folder of the evaluation.

    `model_name` is a folder or a hub name. None means the job's base model as training would start from it,
    which with `init: random` has seeded random weights.

    The cache key covers the weights, the objective and the data of both splits.
    """
    job = workspace.job
    model = find_model(model_name, Path.cwd()) if model_name else UnfinishedRun(workspace).base_model()
    init = "pretrained" if model_name else job.training.init
    contents = read_manifest(manifest)[1]
    weights_key = digest_value(model.identity, job.seed) if init == "random" else model.identity
    data_key = (
        contents.content_digest("held_out"),
        contents.content_digest("train"),
        [source.name for source in contents.sources],
    )
    objective = job.objective
    scoring_inputs = objective.plugin.scoring_inputs(objective.settings, job.folder)
    seed = None if model_name else job.seed
    key = digest_value(FORMAT, data_key, weights_key, objective.code, objective.values, scoring_inputs, seed)
    folder = workspace.store.root / "evaluations" / key[:16]
    touch(folder)  # so that a concurrent `gc` does not free it
    if not (folder / _METRICS_FILE).exists():
        # Imported late, so that importing this module does not load torch.
        from headrace.training.builder import RunBuilder

        training = job.training.model_copy(update={"lora": None, "init": init})
        metrics = RunBuilder(workspace, manifest, model, training).evaluate(folder, weights_key)
        evaluation: EvaluationFile = {
            "format": FORMAT,
            "model": model.name,
            "manifest": manifest.stem,
            "metrics": dict(metrics),
        }
        write_file(folder / _METRICS_FILE, json.dumps(evaluation, indent=2).encode(), durable=True)
    return folder
