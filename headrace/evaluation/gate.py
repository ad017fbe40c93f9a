"""The gate: compares a run's model with the current one, and makes a winner current."""

import json
import logging
import math
from datetime import UTC, datetime
from typing import Any

from headrace import scores
from headrace.errors import JobError, TokenizerMismatchError
from headrace.evaluation.scoring import evaluate_cached
from headrace.manifest import read_manifest
from headrace.runs.history import GateResult, RunRecord
from headrace.runs.model_card import write_model_card
from headrace.runs.settings_diff import snapshot_settings
from headrace.steps.train import TrainedModel
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, hold_lock
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def check_gate(workspace: Workspace, before: dict[str, Any]) -> None:
    """So that a gate which cannot decide is found before the training, and not after it."""
    gate = workspace.job.gate
    if gate and before.get(str(gate.metric)) is None:
        raise JobError(
            f"gate: no held-out data gives `{gate.metric}`. Raise `holdout`, or add a `role: eval` source."
        )


def promote(
    workspace: Workspace, manifest: StorePath, trained: TrainedModel, metrics: dict[str, Any]
) -> RunRecord:
    """A refusal stands until the gate or its data changes, and a person's choice is never undone."""
    history, run, gate = workspace.history, trained.model.parent.name, workspace.job.gate
    judged = digest_value(gate and (gate.model_dump(), read_manifest(manifest)[1].content_digest("held_out")))
    with hold_lock(history.folder / "promotion.lock"):
        # A model without a card has been trained anew, after `gc`.
        carded = (trained.model / "README.md").exists()
        record = next((each for each in history.runs() if each.run == run and carded), None)
        if record and history.overruled(run):
            return record
        if record is None or record.judged != judged or (record.applied and history.current != run):
            verdict = _judge(workspace, manifest, trained.model) if gate and history.current != run else None
            finite = all(
                math.isfinite(value) for value in metrics["after"].values() if isinstance(value, float)
            )
            if not finite:
                log.warning("The model's scores are not finite, so it is not promoted.")
            promoted = finite and (verdict is None or verdict.passed)
            settings = snapshot_settings(workspace) | {"the base model": workspace.base_model.identity}
            record = RunRecord(
                run,
                datetime.now(UTC),
                trained.steps,
                manifest.stem,
                settings,
                metrics,
                judged,
                verdict,
                promoted,
            )
            write_model_card(
                workspace, manifest, record, json.loads(trained.model.with_name("run.json").read_bytes())
            )
            history.record(record)
        if record.promoted and not record.applied:
            history.promote(run, "run")
            record.applied = True
            history.record(record)
    return record


def _judge(workspace: Workspace, manifest: StorePath, model: StorePath) -> GateResult:
    job, history = workspace.job, workspace.history
    assert job.gate is not None
    metric, margin, current = str(job.gate.metric), job.gate.margin, history.current
    against = f"the current model ({current})" if current else "the base model"
    try:
        incumbent = evaluate_cached(workspace, manifest, current and str(history.model(current)))
    except TokenizerMismatchError:
        obstacle = f"it has another tokenizer. `headrace promote JOB {model.parent.name}` replaces it"
        return GateResult(metric, against, None, None, None, None, margin, False, obstacle)
    ours, theirs, (low, high) = scores.compare(
        evaluate_cached(workspace, manifest, str(model)), incumbent, metric
    )
    if not math.isfinite(ours + theirs):
        return GateResult(
            metric, against, None, None, None, None, margin, math.isfinite(ours), "a score is not finite"
        )
    higher = job.objective.plugin.metrics(job.objective.settings)[metric] == "higher"
    gain, interval = (ours - theirs, (low, high)) if higher else (theirs - ours, (-high, -low))
    passed = (interval[0] if job.gate.significant else gain) > margin
    return GateResult(metric, against, ours, theirs, gain, interval, margin, passed)
