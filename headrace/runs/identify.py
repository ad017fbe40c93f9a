"""Finds the run that a job asks for: one to start, to resume, or that has finished."""

import logging
from dataclasses import replace

from headrace.models.resolve import Model
from headrace.runs.history import History, history_of
from headrace.runs.run import Run, RunFile, read_run_file
from headrace.runs.unfinished import UnfinishedRun
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.strings.references import conceal
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_IDENTITY_KEYS = ("job", "data", "weights", "seed", "train", "objective", "selection")


def find_run(workspace: Workspace, manifest: StorePath) -> Run:
    """Return the run that trains on `manifest` with the job's settings. Nothing is written.

    With `start_from: current`, data that the job has had before needs a new run, from today's model. So an
    earlier run counts only while it is the job's latest: unfinished, current, or the last to finish. A run
    that has begun keeps its starting point, even if another model has become current since.
    """
    unfinished = UnfinishedRun(workspace)
    base = unfinished.base_model()
    first = Run.for_job(workspace, manifest, base, unfinished.sequence_number())
    if workspace.job.training.start_from == "base":
        return first

    history = history_of(workspace)
    finished = [record.run for record in history.runs()]
    current = history.current or history.lost_current
    # A queue's runs are numbered, so their ids are never used twice.
    latest = [first.id] if first.sequence_number else [unfinished.run_id(), current, *finished[-1:]]
    for run_id in filter(None, latest):
        run_file = read_run_file(first.folder.with_name(run_id))
        if run_file and (first.sequence_number or _is_same_work(run_file, first)):
            return _vary(first, run_id, run_file["started_from"])

    start = _find_start(history, base)
    first_file = read_run_file(first.folder)
    is_id_taken = first_file["started_from"] != start if first_file else first.id in finished
    needs_new_id = is_id_taken and not first.sequence_number
    return _vary(first, digest_value(first.id, start)[:16] if needs_new_id else first.id, start)


def _is_same_work(run_file: RunFile, run: Run) -> bool:
    """Return whether a run has the data and the settings of `run`, whichever model it started from."""
    return all(
        digest_value(run_file.get(key)) == digest_value(run.description.get(key)) for key in _IDENTITY_KEYS
    )


def _vary(run: Run, run_id: str, start: str | None) -> Run:
    return replace(
        run, folder=run.folder.with_name(run_id), description=run.description | {"started_from": start}
    )


def _find_start(history: History, base: Model) -> str | None:
    """Return the current run, unless it descends from another base model."""
    current = history.current
    current_file = read_run_file(history.model(current).parent) if current else None
    if current_file and current_file["weights"] != base.identity:
        # A new commit of the same hub model is no reason to give up what has been learnt.
        is_same_hub_model = base.revision and current_file["model"] == conceal(base.name)
        if not is_same_hub_model:
            log.warning(
                "The current model comes from other weights than %s, so this run starts from that.", base.name
            )
            return None
    return current
