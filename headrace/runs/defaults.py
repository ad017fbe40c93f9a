"""The defaults that a job keeps from the release that first prepared it, so an upgrade retrains nothing."""

import msgspec

from headrace.job.job import JobSource
from headrace.runs.history import history_of
from headrace.runs.run import read_job_name
from headrace.settings.job import HoldoutBy
from headrace.shards.topics import Holdout
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned
from headrace.workspace import Workspace


class JobDefaults(Versioned):
    """The content of defaults.json in a job's folder. Release 0.1.0 did not write it."""

    holdout_by: HoldoutBy


def find_holdout_by(workspace: Workspace) -> HoldoutBy:
    """Return the job's `holdout_by`, or else the default that it has in this store."""
    return workspace.job.holdout_by or _find_defaults(workspace).holdout_by


def find_holdout(workspace: Workspace, source: JobSource) -> Holdout:
    """Return how one of the job's sources is split."""
    job, is_by_topic = workspace.job, find_holdout_by(workspace) == "topic"
    return Holdout(job.held_out_fraction(source), is_by_topic, job.validation_fraction(source))


def save_defaults(workspace: Workspace) -> None:
    """Fix the job's defaults. Call this before anything is saved that would pass for the work of 0.1.0."""
    path = _defaults_path(workspace)
    if not path.exists():
        write_file(path, msgspec.json.encode(_find_defaults(workspace)), durable=True)


def _find_defaults(workspace: Workspace) -> JobDefaults:
    history, path = history_of(workspace), _defaults_path(workspace)
    run_folders = (run_file.parent for run_file in workspace.store.root.glob("runs/*/run.json"))
    # The file is looked for twice, since another command may be saving the job's first preparation.
    if not path.exists():
        has_past = (
            history.preparation() is not None
            or any(history.folder.glob("runs/*.json"))
            or workspace.job.name in map(read_job_name, run_folders)
        )
        if not path.exists():
            return JobDefaults("record" if has_past else "topic")
    return read_versioned(
        path, JobDefaults, cure="Restore it from a copy, or set `holdout_by` and remove it."
    )


def _defaults_path(workspace: Workspace) -> StorePath:
    return history_of(workspace).folder / "defaults.json"
