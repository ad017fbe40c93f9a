"""Scores a model on a manifest's held-out data, once for each pair of them."""

import json
from pathlib import Path
from typing import Any

from headrace import scores
from headrace.manifest import read_manifest
from headrace.models.resolve import find_model
from headrace.runs.run import UnfinishedRun
from headrace.scores import Metrics
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, touch, write_file
from headrace.store.versions import check_format
from headrace.workspace import Workspace

FORMAT = 1


def read_evaluation(folder: StorePath) -> Metrics:
    """Return an evaluation's metrics. If it saved details, such as replies, `files` names their folder."""
    record = json.loads((folder / "metrics.json").read_bytes())
    check_format(str(folder), record["format"], FORMAT)
    metrics: dict[str, Any] = record["metrics"]
    if any(path.name not in ("metrics.json", scores.FILE) for path in folder.glob("[!.]*")):
        metrics["files"] = str(folder)
    return metrics


def evaluate_cached(workspace: Workspace, manifest: StorePath, model: str | None) -> StorePath:
    """The folder of that evaluation."""
    job, store = workspace.job, workspace.store
    chosen = find_model(model, Path.cwd()) if model else UnfinishedRun(workspace).base_model()
    init = "pretrained" if model else job.training.init
    contents = read_manifest(manifest)[1]
    weights = digest_value(chosen.identity, job.seed) if init == "random" else chosen.identity
    data = (
        contents.content_digest("held_out"),
        contents.content_digest("train"),
        [each.name for each in contents.sources],
    )
    objective = job.objective
    inputs = objective.plugin.scoring_inputs(objective.settings, job.folder)
    key = digest_value(
        FORMAT, data, weights, objective.code, objective.values, inputs, None if model else job.seed
    )
    folder = store.root / "evaluations" / key[:16]
    touch(folder)
    if not (folder / "metrics.json").exists():
        from headrace.training.builder import RunBuilder  # pool workers must not pay for torch

        training = job.training.model_copy(update={"lora": None, "init": init})
        metrics = RunBuilder(workspace, manifest, chosen, training).score(folder, weights)
        record = {"format": FORMAT, "model": chosen.name, "manifest": manifest.stem, "metrics": dict(metrics)}
        write_file(folder / "metrics.json", json.dumps(record, indent=2).encode(), durable=True)
    return folder
