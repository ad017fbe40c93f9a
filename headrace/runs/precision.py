"""Keeps a run, and the scores that judge it, in the precision that it began with."""

from dataclasses import replace

from headrace.runs.run import Run, read_run_file
from headrace.settings.job import Precision
from headrace.workspace import Workspace


def keep_precision(workspace: Workspace, run: Run) -> tuple[Workspace, Run]:
    """Return the workspace and the run with the run's precision. A new run takes this machine's."""
    run_file = read_run_file(run.folder)
    precision = run_file.get("precision") if run_file else None
    if precision is None and run.model.exists():  # release 0.1.0 did not note it
        return workspace, run
    precision = precision or find_precision(workspace)
    return workspace.with_precision(precision), replace(
        run, description=run.description | {"precision": precision}
    )


def find_precision(workspace: Workspace) -> Precision:
    """Return the precision to train and score in. This imports torch only if the hardware has to decide."""
    job, setting = workspace.job, workspace.precision or workspace.job.training.precision
    if setting is not None and setting != "auto":
        return setting
    from headrace.models.precision import choose_precision, find_device_type

    return choose_precision(setting, find_device_type(job.execution.device))
