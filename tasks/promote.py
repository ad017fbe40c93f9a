"""The `promote` task: records a finished run, and makes its model current if it passes the gate."""

import logging
import math
from datetime import UTC, datetime

from msgspec import structs

from headrace.evaluation.examples import digest_scoring
from headrace.evaluation.judging import judge
from headrace.manifest import read_manifest
from headrace.orchestration.task import job_name, task
from headrace.runs.alarms import find_warnings
from headrace.runs.ancestry import find_parent
from headrace.runs.erasures import find_marked, read_erasures
from headrace.runs.history import History, history_of
from headrace.runs.metrics import sum_metrics
from headrace.runs.model_card import write_model_card
from headrace.runs.model_files import verify_model
from headrace.runs.night_scores import save_night_scores
from headrace.runs.run_record import RunRecord
from headrace.runs.seen import find_seen
from headrace.runs.settings_diff import snapshot_settings
from headrace.runs.suspects import load_suspects
from headrace.runs.unfinished import UnfinishedRun
from headrace.runs.verdict import Hold
from headrace.scores import RunMetrics
from headrace.steps.fit import TrainedModel
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@task("promote", subject=job_name)
def promote(
    workspace: Workspace, manifest: StorePath, trained: TrainedModel, metrics: RunMetrics, may_promote: bool
) -> RunRecord:
    """Put a run's model through the gate, record the outcome, and move the job's `current` link to a winner.

    A refusal stands until the gate or the held-out data changes, and a hold until its cause does. A choice
    that a person has made with `headrace promote` is never undone by the same run.
    """
    history, run = history_of(workspace), trained.model.parent.name
    gate_digests = _digest_gate(workspace, manifest)
    with history.lock_promotion():
        past = history.record(run)
        # A model without a card has been trained again, so the old decision does not count.
        record = past if (trained.model / "README.md").exists() else None
        if record and history.is_overruled(run) and history.current not in find_marked(history):
            return record
        hold = _find_hold(workspace, manifest, trained, record, may_promote=may_promote)
        is_current = history.current == run
        is_stale = record is not None and not is_current and _is_stale(history, record, hold)
        if record is None or record.gate_digest not in gate_digests or is_stale:
            fresh = _decide(
                workspace, manifest, trained, metrics, gate_digests[0], None if is_current else hold
            )
            record = _supersede(past, fresh, is_current=is_current and record is not None)
            write_model_card(workspace, manifest, record)
            history.save_run(record)
        # The decision is recorded before the link moves, so that a current model always has its record.
        if record.is_promoted and not record.is_applied:
            verify_model(trained.model)
            history.promote(run, "run")
            record.is_applied = True
            history.save_run(record)
    return record


def _is_stale(history: History, record: RunRecord, hold: Hold | None) -> bool:
    """Return whether a model that is not current needs a new decision, though the gate is the same.

    A decision to promote it was made against a model that may have been replaced since. One to refuse
    it was made against a model that may have been marked since.
    """
    if any(history.current in each.runs and each.time > record.time for each in read_erasures(history)):
        return True
    return record.is_promoted or record.hold not in (None, hold)


def _digest_gate(workspace: Workspace, manifest: StorePath) -> list[str]:
    """Return the digest of what a decision rests on, and then the one that release 0.1.0 gave it, if any."""
    job, held_out = workspace.job, read_manifest(manifest)[1].content_digest("held_out")
    checks = job.gate and [
        (check.model_dump(exclude_defaults=True), check.has_margin, check.needs_gain) for check in job.gate
    ]
    scoring_inputs = digest_scoring(workspace, manifest)
    digests = [digest_value(checks, held_out, scoring_inputs)]
    released_keys = {"metric", "margin", "significant"}
    if job.scorers:
        return digests
    if job.gate == ():
        digests.append(digest_value(None))
    elif (
        job.gate
        and len(job.gate) == 1
        and job.gate[0].model_dump(exclude_defaults=True).keys() <= released_keys
    ):
        digests.append(digest_value((job.gate[0].model_dump(include=released_keys), held_out)))
    return digests


def _find_hold(
    workspace: Workspace,
    manifest: StorePath,
    trained: TrainedModel,
    record: RunRecord | None,
    *,
    may_promote: bool,
) -> Hold | None:
    history = history_of(workspace)
    was_withdrawn = record is not None and record.hold == "withdrawn"
    if UnfinishedRun(workspace).withdrawn() or (
        was_withdrawn and not _is_prepared_again(history, manifest, record)
    ):
        return "withdrawn"
    if not may_promote:
        return "no-promote"
    if history.is_pinned and history.current:
        return "pinned"
    is_untrained = workspace.job.sampling and trained.rounds and not trained.rounds.account.kept
    return "untrained" if is_untrained else None


def _is_prepared_again(history: History, manifest: StorePath, record: RunRecord | None) -> bool:
    """Return whether the sources have given this manifest since the run was judged."""
    preparation = history.preparation()
    if preparation is None or record is None:
        return False
    return preparation.manifest == manifest.stem and preparation.start_time > record.time.timestamp()


def _decide(
    workspace: Workspace,
    manifest: StorePath,
    trained: TrainedModel,
    metrics: RunMetrics,
    gate_digest: str,
    hold: Hold | None,
) -> RunRecord:
    """Decide whether to promote the model, and return the run's record for the history."""
    history, run = history_of(workspace), trained.model.parent.name
    judgement = judge(workspace, manifest, run)
    if judgement.scores and history.current != run:
        save_night_scores(history, run, judgement.scores)
    is_finite = all(math.isfinite(value) for value in metrics["after"].values() if isinstance(value, float))
    if not is_finite:
        log.warning("The model's scores are not finite, so it is not promoted.")
    has_passed = is_finite and (judgement.gate_result is None or judgement.gate_result.has_passed)
    accounts = {source.name: source.account for source in read_manifest(manifest)[1].sources}
    if (queue := workspace.job.leased_source) and trained.rounds:
        accounts[queue.name] = trained.rounds.account
    suspects = load_suspects(trained.model.parent)
    digests = {
        "the base model": workspace.base_model.identity,
        "the gate": digest_value(workspace.job.raw_values.get("gate")),
    }
    return RunRecord(
        run=run,
        time=datetime.now(UTC),
        steps=trained.steps,
        manifest=manifest.stem,
        settings=snapshot_settings(workspace) | digests,
        metrics=metrics,
        gate_digest=gate_digest,
        gate_result=judgement.gate_result,
        is_promoted=has_passed and hold is None,
        # Removed records must keep the model back under any later gate too.
        hold=hold if has_passed or hold == "withdrawn" else None,
        comparison=judgement.comparison,
        rivals=judgement.rivals if has_passed else None,
        data=accounts,
        warnings=find_warnings(history, manifest) + ([suspects.alarm] if suspects and suspects.alarm else []),
        surprise=suspects.surprise.loss if suspects and suspects.surprise else None,
        started_from=find_parent(history, run),
        training=sum_metrics(trained.model.parent, find_seen(workspace.store, run).novelty),
    )


def _supersede(past: RunRecord | None, fresh: RunRecord, *, is_current: bool) -> RunRecord:
    """Return `fresh` with the earlier decisions. A current model keeps its decision, and gets new scores."""
    if past is None:
        return fresh
    if is_current:
        return structs.replace(
            past,
            manifest=fresh.manifest,
            settings=fresh.settings,
            metrics=fresh.metrics,
            gate_digest=fresh.gate_digest,
            comparison=fresh.comparison,
        )
    was_cut_short = past.is_promoted and not past.is_applied
    return structs.replace(fresh, earlier=past.earlier if was_cut_short else [*past.earlier, past.decision])
