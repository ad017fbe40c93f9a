"""`headrace train JOB`: from an earlier preparation to a promoted model."""

import json
from typing import Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, NoPromote, Stdout


def train(
    job: JobFile,
    /,
    *,
    manifest: Annotated[
        str | None, Parameter(metavar="M", help="The manifest. Default: that of the job's last preparation.")
    ] = None,
    no_promote: NoPromote = False,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Run the training flow on a manifest, and print a `RunResult`, as `headrace run` does."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_run_result
    from headrace.flows.train import train_job
    from headrace.manifest import find_prepared
    from headrace.reports.results import RunResult, prepare_result
    from headrace.runs.unfinished import UnfinishedRun, find_last_manifest
    from headrace.steps.select import PreparedData
    from headrace.store.paths import to_store_path
    from headrace.tasks.recheck import recheck

    with flags.open_workspace(job) as workspace:
        path = to_store_path(manifest) if manifest else find_last_manifest(workspace)
        preparation = prepare_result(PreparedData(find_prepared(path)))
        if path == UnfinishedRun(workspace).manifest():
            recheck(workspace, path, needs_sources=False)
            workspace.pool.close()  # training needs the memory of the workers
        with set_up_flow(workspace, flags, needs_sources=False):
            if flags.direct:
                training = train_job(workspace, path, may_promote=not no_promote)
            else:
                from headrace.flows import pipeline

                parameters = flow_parameters(job, workspace, flags)
                training = pipeline.train(**parameters, manifest=str(path), promote=not no_promote)
    result: RunResult = {**preparation, **training}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print_run_result(result, stdout)
