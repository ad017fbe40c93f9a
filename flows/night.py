"""Decides what a night trains: all records, the new ones with replay, or nothing."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.errors import JobError
from headrace.manifest import find_prepared, manifest_path
from headrace.runs.ancestry import count_runs_since_full, find_start
from headrace.runs.erasures import find_marked, is_erased
from headrace.runs.history import history_of
from headrace.runs.identify import find_run, find_run_from
from headrace.runs.lineage import plan_segment
from headrace.runs.run import Run, read_run_file
from headrace.runs.seen import NOTHING_SEEN, Novelty, count_new_records, find_seen, list_trained
from headrace.runs.unfinished import UnfinishedRun
from headrace.store.paths import StorePath
from headrace.tasks.replay import replay
from headrace.workspace import Workspace


@dataclass(frozen=True)
class Night:
    """The run that a job is due for. It may have begun or finished."""

    run: Run
    manifest: StorePath
    """What it trains on, which under `replay` is only a part of the prepared records."""


@dataclass(frozen=True)
class SkippedNight:
    """The current model stands."""

    run: str
    reason: str


class Prediction(NamedTuple):
    """What `headrace status` says of the next night."""

    trains: bool
    novelty: Novelty = Novelty(0, 0)
    start: str | None = None
    skipped: str | None = None


def predict_night(workspace: Workspace, prepared: StorePath) -> Prediction:
    """Plan a night as a run does, and count the records that its steps would take."""
    night, job = plan_night(workspace, prepared), workspace.job
    if isinstance(night, SkippedNight):
        return Prediction(trains=False, skipped=night.reason)
    if night.run.model.exists():
        return Prediction(trains=False)
    start = night.run.description["started_from"]
    seen = find_seen(workspace.store, start) if start else NOTHING_SEEN
    trained = list_trained(plan_segment(night.manifest, job.training, job.seed))
    return Prediction(True, seen.count_novelty(trained), start)


def plan_night(workspace: Workspace, prepared: StorePath) -> Night | SkippedNight:
    """Return what the job does with a preparation. A run that has begun keeps the plan that it had."""
    job, history = workspace.job, history_of(workspace)
    if is_erased(history, prepared):
        raise JobError(f"{prepared} holds erased records. Run `headrace prepare` again.")
    if begun := _find_begun(workspace, prepared):
        return begun
    ratio, min_new, full_every = job.training.replay, job.cadence.min_new, job.cadence.full_every
    current = history.current
    if current is None or (ratio is None and not (min_new or full_every)):
        return Night(find_run(workspace, prepared), prepared)

    start = find_start(history, UnfinishedRun(workspace).base_model())
    new = count_new_records(workspace.store, prepared, start)
    is_standing = start == current  # otherwise it is marked, or has another base, and must be replaced
    if is_standing and min_new and new < min_new and full_every != 1:
        count = "1 record is" if new == 1 else f"{new:,} records are"
        return SkippedNight(current, f"{count} new to the current model, and `train.min_new` is {min_new:,}")
    if full_every and (full_every == 1 or (new and count_runs_since_full(history) + 1 >= full_every)):
        return Night(find_run_from(workspace, prepared, None), prepared)
    if ratio is None:
        return Night(find_run(workspace, prepared), prepared)
    if start is None:
        return Night(find_run_from(workspace, prepared, None), prepared)
    if new:
        chosen = replay(workspace, prepared, start)
        return Night(find_run_from(workspace, chosen, start), chosen)
    if is_standing:
        return SkippedNight(current, "No record is new to the current model")
    return _judge_again(workspace, start, prepared)


def _find_begun(workspace: Workspace, prepared: StorePath) -> Night | None:
    unfinished = UnfinishedRun(workspace)
    manifest, run_id = unfinished.manifest(), unfinished.run_id()
    if not (manifest and run_id) or run_id in find_marked(history_of(workspace)):
        return None
    run = find_run(workspace, manifest) if find_prepared(manifest) == prepared else None
    return Night(run, manifest) if run and run.id == run_id and read_run_file(run.folder) else None


def _judge_again(workspace: Workspace, ancestor: str, prepared: StorePath) -> Night:
    """Return the finished run of a clean ancestor that has learnt all that is left after an erasure."""
    folder = history_of(workspace).model(ancestor).parent
    run_file = read_run_file(folder)
    assert run_file is not None
    manifest = manifest_path(workspace.store, run_file["manifest"])
    return Night(Run(folder, run_file), manifest if manifest.exists() else prepared)
