"""Discards a job's unfinished runs, for `headrace abandon`."""

import logging

from headrace.runs.history import History, history_of
from headrace.runs.journal import Journal
from headrace.runs.run import list_job_run_folders
from headrace.runs.unfinished import UnfinishedRun, iter_markers
from headrace.store.paths import StorePath, hold_lock, remove_folder
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def abandon_runs(workspace: Workspace) -> list[str]:
    """Remove every run that the job has begun and that has not been judged, and return their ids.

    Raise `BusyError` if the job or one of those runs is at work.
    """
    store, name = workspace.store, workspace.job.name
    with history_of(workspace).lock_job(name):
        histories = [History(store, folder) for folder in store.root.glob("jobs/*/")]
        judged = {record.run for history in histories for record in history.runs()}
        own = {folder.name: folder for folder in list_job_run_folders(workspace)}
        unfinished = [
            run for run, folder in own.items() if run not in judged or not (folder / "model").exists()
        ]
        for run in unfinished:
            _remove_run(own[run], is_remote=store.is_remote)
        for path, marker in iter_markers(store):
            if marker["run"] in own:
                path.unlink(missing_ok=True)
        marked = UnfinishedRun(workspace)
        if folderless := marked.run_id():  # a crash has left the marker without its run.json
            unfinished.append(folderless)
            marked.clear()
    return unfinished


def _remove_run(folder: StorePath, *, is_remote: bool) -> None:
    busy = f"Another process is training the run {folder.name}. Stop it first."
    with hold_lock(folder / "lock", if_busy=busy):
        if consumed := Journal(folder).totals().account.kept:
            log.warning(
                f"The run {folder.name} has used up {consumed:,} records, which its queue counts as trained."
            )
        if not is_remote:
            remove_folder(folder)
    if is_remote:  # the lease is one of the run's own files
        remove_folder(folder)
