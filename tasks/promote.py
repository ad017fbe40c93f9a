"""The `promote` task: records a finished run, and makes its model current if it passes the gate."""

import json
import logging
import math
from datetime import UTC, datetime

from headrace.evaluation.gate import run_gate
from headrace.manifest import read_manifest
from headrace.orchestration.task import job_name, task
from headrace.runs.history import RunRecord, history_of
from headrace.runs.model_card import write_model_card
from headrace.runs.run import RunFile
from headrace.runs.settings_diff import snapshot_settings
from headrace.scores import RunMetrics
from headrace.steps.fit import TrainedModel
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, hold_lock
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@task("promote", subject=job_name)
def promote(
    workspace: Workspace, manifest: StorePath, trained: TrainedModel, metrics: RunMetrics
) -> RunRecord:
    """Put a run's model through the gate, record the outcome, and move the job's `current` link to a winner.

    A refusal stands until the gate or the held-out data changes. A choice that a person has made with
    `headrace promote` is never undone.
    """
    history, run, gate = history_of(workspace), trained.model.parent.name, workspace.job.gate
    gate_digest = digest_value(
        gate and (gate.model_dump(), read_manifest(manifest)[1].content_digest("held_out"))
    )
    with hold_lock(history.folder / "promotion.lock"):
        # A model without a card was trained again after garbage collection, so its old record does not count.
        has_card = (trained.model / "README.md").exists()
        record = next((past for past in history.runs() if past.run == run and has_card), None)
        if record and history.is_overruled(run):
            return record
        if (
            record is None
            or record.gate_digest != gate_digest
            or (record.is_applied and history.current != run)
        ):
            record = _decide(workspace, manifest, trained, metrics, gate_digest)
            run_file: RunFile = json.loads(trained.model.with_name("run.json").read_bytes())
            write_model_card(workspace, manifest, record, run_file)
            history.save_run(record)
        # The decision is recorded before the link moves, so a retry after a crash applies the same one.
        if record.is_promoted and not record.is_applied:
            history.promote(run, "run")
            record.is_applied = True
            history.save_run(record)
    return record


def _decide(
    workspace: Workspace, manifest: StorePath, trained: TrainedModel, metrics: RunMetrics, gate_digest: str
) -> RunRecord:
    """Decide whether to promote the model, and return the run's record for the history."""
    run = trained.model.parent.name
    needs_gate = workspace.job.gate and history_of(workspace).current != run
    gate_result = run_gate(workspace, manifest, trained.model) if needs_gate else None
    is_finite = all(math.isfinite(value) for value in metrics["after"].values() if isinstance(value, float))
    if not is_finite:
        log.warning("The model's scores are not finite, so it is not promoted.")
    return RunRecord(
        run=run,
        time=datetime.now(UTC),
        steps=trained.steps,
        manifest=manifest.stem,
        settings=snapshot_settings(workspace) | {"the base model": workspace.base_model.identity},
        metrics=metrics,
        gate_digest=gate_digest,
        gate_result=gate_result,
        is_promoted=is_finite and (gate_result is None or gate_result.has_passed),
    )
