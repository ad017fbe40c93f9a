"""Finds the run that a job asks for: one to start, to resume, or that has finished."""

from collections.abc import Iterator
from dataclasses import replace

from headrace.runs.ancestry import find_start
from headrace.runs.erasures import find_marked
from headrace.runs.history import history_of
from headrace.runs.run import Run, RunFile, read_run_file
from headrace.runs.unfinished import UnfinishedRun
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

_IDENTITY_KEYS = (
    "job",
    "data",
    "weights",
    "seed",
    "train",
    "objective",
    "selection",
    "reference",
    "sampling",
)


def find_run(workspace: Workspace, manifest: StorePath) -> Run:
    """Return the run that trains on `manifest` with the job's settings. Nothing is written.

    With `start_from: current`, data that the job has had before needs a new run, from today's model. So an
    earlier run counts only while it is the job's latest: unfinished, current, or the last to finish. A run
    that has begun keeps its starting point, even if another model has become current since.
    """
    first = _find_first(workspace, manifest)
    if workspace.job.training.start_from == "base":
        return _avoid_marked(workspace, first)
    if latest := next(_iter_latest(workspace, first), None):
        return latest
    return _name_run(
        workspace, first, find_start(history_of(workspace), UnfinishedRun(workspace).base_model())
    )


def find_run_from(workspace: Workspace, manifest: StorePath, start: str | None) -> Run:
    """Return the run as `find_run` does, but the one that starts from this run's model, or from the base."""
    first = _find_first(workspace, manifest)
    same_start = (run for run in _iter_latest(workspace, first) if run.description["started_from"] == start)
    return next(same_start, None) or _name_run(workspace, first, start)


def _find_first(workspace: Workspace, manifest: StorePath) -> Run:
    """Return the run that starts from the base model, under the id that it has if no other has taken that."""
    unfinished = UnfinishedRun(workspace)
    return Run.for_job(workspace, manifest, unfinished.base_model(), unfinished.sequence_number())


def _iter_latest(workspace: Workspace, first: Run) -> Iterator[Run]:
    """Yield those of the job's latest runs that do the work of `first`, and are not marked."""
    history = history_of(workspace)
    latest = [
        UnfinishedRun(workspace).run_id(),
        history.current or history.lost_current,
        *(record.run for record in history.runs()[-1:]),
    ]
    marked = find_marked(history)
    # A queue's runs are numbered, so their ids are never used twice.
    for run_id in filter(None, [first.id] if first.sequence_number else latest):
        run_file = None if run_id in marked else read_run_file(first.folder.with_name(run_id))
        if run_file and (first.sequence_number or _is_same_work(run_file, first)):
            yield _vary(first, run_id, run_file["started_from"])


def _name_run(workspace: Workspace, first: Run, start: str | None) -> Run:
    """Return the run that does the work of `first` from `start`, with an id that no other start has."""
    first_file = read_run_file(first.folder)
    is_id_taken = (
        first_file["started_from"] != start if first_file else history_of(workspace).record(first.id)
    )
    needs_new_id = is_id_taken and not first.sequence_number
    run = _vary(first, digest_value(first.id, start)[:16] if needs_new_id else first.id, start)
    return _avoid_marked(workspace, run)


def _avoid_marked(workspace: Workspace, run: Run) -> Run:
    """Return the run under an id that no erasure has marked."""
    marked = find_marked(history_of(workspace))
    while run.id in marked:
        if run.sequence_number:
            number = run.sequence_number + 1
            run = Run(run.folder.with_name(f"{run.id.rpartition('-')[0]}-{number}"), run.description, number)
        else:
            run = _vary(run, digest_value(run.id, "erased")[:16], run.description["started_from"])
    return run


def _is_same_work(run_file: RunFile, run: Run) -> bool:
    """Return whether a run has the data and the settings of `run`, whichever model it started from."""
    return all(
        digest_value(run_file.get(key)) == digest_value(run.description.get(key)) for key in _IDENTITY_KEYS
    )


def _vary(run: Run, run_id: str, start: str | None) -> Run:
    return replace(
        run, folder=run.folder.with_name(run_id), description=run.description | {"started_from": start}
    )
