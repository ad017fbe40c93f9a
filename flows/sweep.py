"""A sweep: prepare -> (train -> evaluate) for each variant. Nothing is promoted."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from headrace.errors import HeadraceError, JobError
from headrace.evaluation.scoring import load_scores
from headrace.evaluation.validation import Validation
from headrace.flows.night import SkippedNight, plan_night
from headrace.flows.prepare import build_round, prepare_data
from headrace.job.file import load_job
from headrace.job.variants import Variant
from headrace.manifest import find_validation, read_manifest
from headrace.models.quantization import check_quantization
from headrace.reports.results import SweepResult, TrialResult, VariantResult
from headrace.runs.precision import keep_precision
from headrace.runs.unfinished import UnfinishedRun
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.tasks.evaluate import evaluate
from headrace.tasks.train import train
from headrace.training.selection import rank_metrics
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def open_variant(workspace: Workspace, overrides: Sequence[str]) -> Workspace:
    """Return a workspace for the job with these overrides and a validation split, on the same store."""
    job = replace(load_job(workspace.job.file, overrides), is_swept=True, store_root=workspace.store.root)
    if job.leased_source:
        raise JobError("A queue gives each record only once, so its variants could not be compared.")
    if not job.holdout:
        raise JobError("holdout: it also sizes the validation split that ranks a sweep, so it cannot be 0.")
    if job.main_metric != workspace.job.main_metric:
        raise JobError("The variants of a sweep must be ranked by one metric. Name it in `gate`.")
    return Workspace(job, workspace.store, workspace.pool)


def try_variant(workspace: Workspace, manifest: StorePath) -> TrialResult:
    """Train one variant, unless it has finished before, and score it on the validation split."""
    check_quantization(workspace.base_model, workspace.job.training)
    night = plan_night(workspace, manifest)
    if isinstance(night, SkippedNight):
        raise JobError(f"{night.reason}, so there is nothing to train the variants on.")
    workspace, run = keep_precision(workspace, night.run)
    validation = Validation(workspace, manifest, run)
    validation.check_can_choose()
    trained = train(workspace, night.manifest, run, build_round)
    UnfinishedRun(workspace).clear()
    metrics = evaluate(workspace, validation.manifest, str(trained.model))
    metrics = validation.without_seen(
        metrics, load_scores(workspace, validation.manifest, str(trained.model))
    )
    return {"model": str(trained.model), "steps": trained.steps, "metrics": metrics}


def sweep_job(
    workspace: Workspace,
    variants: Sequence[Variant],
    try_variant: Callable[[Workspace, StorePath], TrialResult] = try_variant,
) -> SweepResult:
    """Train each variant, and rank them. One that fails comes last, and the others go on.

    The Prefect flow passes a function that runs each variant as a subflow.
    """
    workspaces = [open_variant(workspace, variant.overrides) for variant in variants]
    manifests = _prepare_each(workspaces)
    workspace.pool.close()  # training needs the memory of the workers
    ranked: list[tuple[list[float], VariantResult]] = []
    errors: list[Exception] = []
    for number, (variant, each, manifest) in enumerate(zip(variants, workspaces, manifests, strict=True), 1):
        log.info("Variant %d of %d: %s", number, len(variants), " ".join(variant.varied))
        result = VariantResult(settings=variant.varied, model=None, steps=None, metrics={}, error=None)
        rank = []
        try:
            trial = try_variant(each, manifest)
            rank = rank_metrics(each.job, trial["metrics"])
            result = VariantResult(settings=variant.varied, **trial, error=None)
        except (HeadraceError, RuntimeError, MemoryError) as error:  # torch's OOM is a RuntimeError
            log.warning("This variant has failed: %s", error)
            errors.append(error)
            result["error"] = str(error)
        ranked.append((rank, result))
    if len(errors) == len(variants):
        raise errors[0]
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    return {"metric": str(workspace.job.main_metric), "variants": [result for _, result in ranked]}


def _prepare_each(workspaces: Sequence[Workspace]) -> list[StorePath]:
    """Return each variant's manifest. Variants that differ only in how they train share one preparation."""
    manifests: dict[str, StorePath] = {}
    keys = [digest_value(each.job.raw_values | {"train": None}, each.recipes) for each in workspaces]
    for key, each in zip(keys, workspaces, strict=True):
        if key not in manifests:
            manifests[key] = prepare_data(each).manifest
    validations = (read_manifest(find_validation(path) or path)[1] for path in set(manifests.values()))
    if len({validation.content_digest("held_out") for validation in validations}) > 1:
        log.warning("The variants differ in their validation data or its tokens, so compare them with care.")
    return [manifests[key] for key in keys]
