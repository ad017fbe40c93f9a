"""Scores a model on a manifest's held-out data, and caches the result in the store's `evaluations` folder."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from headrace import scores
from headrace.errors import DamagedFileError
from headrace.evaluation.examples import digest_scoring
from headrace.evaluation.ranks import score_model
from headrace.evaluation.suspects import Inquiry
from headrace.manifest import read_manifest
from headrace.models.resolve import Model, find_model
from headrace.runs.model_files import verify_if_trained
from headrace.runs.precision import find_precision
from headrace.runs.unfinished import UnfinishedRun
from headrace.scores import Metrics, Scores
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, touch, write_file
from headrace.store.versions import check_format, read_versioned
from headrace.strings.references import conceal
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

FORMAT = 1

_METRICS_FILE = "metrics.json"


class EvaluationFile(TypedDict):
    """The content of an evaluation's metrics.json. It is written last, so it marks the folder as complete."""

    format: int
    model: str
    """The model's folder, hub name or server."""
    manifest: str
    """The manifest's digest. Garbage collection keeps the evaluation as long as it keeps that manifest."""
    metrics: dict[str, Any]


def read_evaluation(folder: StorePath) -> Metrics:
    """Return an evaluation's metrics. If it saved details, such as replies, `files` names their folder."""
    metrics = _read_evaluation_file(folder)["metrics"]
    if any(path.name not in (_METRICS_FILE, scores.SCORES_FILE) for path in folder.glob("[!.]*")):
        metrics["files"] = str(folder)
    return metrics


def load_scores(workspace: Workspace, manifest: StorePath, model_name: str | None) -> Scores:
    """Return a model's score on each unit, as `evaluate_cached` saves it. Damaged or old ones are redone."""
    folder = evaluate_cached(workspace, manifest, model_name)
    with suppress(FileNotFoundError, DamagedFileError):
        saved = read_versioned(folder / scores.SCORES_FILE, Scores)
        if saved.revision >= scores.SCORES_REVISION:
            return saved
    (folder / _METRICS_FILE).unlink(missing_ok=True)
    return read_versioned(evaluate_cached(workspace, manifest, model_name) / scores.SCORES_FILE, Scores)


def evaluate_cached(
    workspace: Workspace, manifest: StorePath, model_name: str | None, inquiry: Inquiry | None = None
) -> StorePath:
    """Score a model unless the result is cached, and return the folder of the evaluation.

    `model_name` is a folder or a hub name. None means the job's base model as training would start from it,
    which with `init: random` has seeded random weights. With an `inquiry`, the folder ranks suspects.

    The cache key covers the weights, their precision, the objective and the data of both splits.
    """
    job = workspace.job
    model = find_model(model_name, Path.cwd()) if model_name else UnfinishedRun(workspace).base_model()
    verify_if_trained(model)
    init = "pretrained" if model_name else job.training.init
    contents = read_manifest(manifest)[1]
    weights_key = digest_weights(workspace, model, is_random=init == "random")
    data_key = (
        contents.content_digest("held_out"),
        contents.content_digest("train"),
        [source.name for source in contents.sources],
    )
    objective = job.objective
    scoring_inputs = (inquiry, job.max_new_tokens) if inquiry else digest_scoring(workspace, manifest)
    if inquiry and objective.plugin.relative_metrics:
        scoring_inputs = scoring_inputs, job.scoring_inputs
    seed = None if model_name else job.seed
    folder = evaluation_folder(
        workspace, data_key, weights_key, objective.code, objective.values, scoring_inputs, seed
    )
    if not _is_complete(folder):
        training = job.training.model_copy(update={"init": init, "precision": find_precision(workspace)})
        metrics = score_model(workspace, manifest, model, training, folder, weights_key, inquiry)
        save_evaluation(folder, model.name, manifest, metrics)
    return folder


def digest_weights(workspace: Workspace, model: Model, *, is_random: bool = False) -> str:
    """Return the key under which a model's outputs are cached."""
    job = workspace.job
    key = digest_value(model.identity, job.seed) if is_random else model.identity
    # Without `precision` in the job, the evaluations of earlier releases stay valid.
    return digest_value(key, find_precision(workspace)) if job.training.precision else key


def evaluation_folder(workspace: Workspace, *key: object) -> StorePath:
    """Return the folder for the evaluation that `key` decides."""
    folder = workspace.store.root / "evaluations" / digest_value(FORMAT, *key)[:16]
    touch(folder)  # so that a concurrent `gc` does not free it
    return folder


def save_evaluation(folder: StorePath, model: str, manifest: StorePath, metrics: Metrics) -> None:
    """Write metrics.json, which completes an evaluation's folder."""
    evaluation = EvaluationFile(
        format=FORMAT, model=conceal(model), manifest=manifest.stem, metrics=dict(metrics)
    )
    write_file(folder / _METRICS_FILE, json.dumps(evaluation, indent=2).encode(), durable=True)


def _read_evaluation_file(folder: StorePath) -> EvaluationFile:
    evaluation: EvaluationFile = json.loads((folder / _METRICS_FILE).read_bytes())
    check_format(str(folder), evaluation["format"], FORMAT)
    return evaluation


def _is_complete(folder: StorePath) -> bool:
    try:
        return isinstance(_read_evaluation_file(folder)["metrics"], dict)
    except FileNotFoundError:
        return False
    except (ValueError, LookupError, TypeError):
        log.warning("%s is damaged, so the model is scored again.", folder / _METRICS_FILE)
        return False
