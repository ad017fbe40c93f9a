"""`headrace abandon JOB`: discarding a run that has not finished."""

import json
from typing import TypedDict

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout


class AbandonResult(TypedDict):
    """The result of `headrace abandon`."""

    runs: list[str]
    """The ids of the runs that were discarded."""


def abandon(job: JobFile, /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout) -> None:
    """Remove the job's unfinished runs and their checkpoints, so that the next run reads the sources anew."""
    from headrace.runs.abandon import abandon_runs

    with flags.open_workspace(job) as workspace:
        result: AbandonResult = {"runs": abandon_runs(workspace)}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        lines = [f"The unfinished run {run} is discarded." for run in result["runs"]]
        print("\n".join(lines) or "This job has no unfinished run.", file=stdout)
