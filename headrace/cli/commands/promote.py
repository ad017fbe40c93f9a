"""`headrace promote JOB [RUN]`: choosing the current model by hand, or rolling back."""

import json
from typing import Annotated, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout
from headrace.errors import JobError


class PromoteResult(TypedDict):
    """The result of `headrace promote`."""

    run: str
    current: str
    """The path of the link to the job's current model, which is now that run's."""


def promote(
    job: JobFile,
    run: Annotated[
        str | None, Parameter(help="The run's id or folder. Default: the run that was current before.")
    ] = None,
    /,
    *,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Make a finished run's model the current one, without asking the gate."""
    from headrace.runs.history import history_of
    from headrace.store.paths import hold_lock

    with flags.open_workspace(job) as workspace:
        history = history_of(workspace)
        with hold_lock(history.folder / "promotion.lock"):
            run_id = history.find(run) if run else history.previous()
            if run_id is None:
                raise JobError(
                    "No model was current before this one. `headrace status` lists the runs to name."
                )
            if not history.model(run_id).exists():
                raise JobError(f"The model of the run {run_id} has been freed by `headrace gc`.")
            history.promote(run_id, "hand" if run else "going back")
    result: PromoteResult = {"run": run_id, "current": str(history.link)}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print(f"{result['current']} is now the model of {result['run']}.", file=stdout)
