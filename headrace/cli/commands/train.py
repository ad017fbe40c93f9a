"""`headrace train JOB`: from an earlier preparation to a promoted model."""

import json
from typing import Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout


def train(
    job: JobFile,
    /,
    *,
    manifest: Annotated[
        str | None, Parameter(metavar="M", help="The manifest. Default: that of the job's last preparation.")
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Run the training flow on a manifest, and print a `RunResult`, as `headrace run` does."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_run_result
    from headrace.flows.train import train_job
    from headrace.reports.results import RunResult, prepare_result
    from headrace.runs.unfinished import find_last_manifest
    from headrace.steps.select import PreparedData
    from headrace.store.paths import to_store_path

    with flags.open_workspace(job) as workspace:
        path = to_store_path(manifest) if manifest else find_last_manifest(workspace)
        preparation = prepare_result(PreparedData(path))
        with set_up_flow(workspace, flags, needs_sources=False):
            if flags.direct:
                training = train_job(workspace, path)
            else:
                from headrace.flows import pipeline

                training = pipeline.train(**flow_parameters(job, workspace, flags), manifest=str(path))
    result: RunResult = {**preparation, **training}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print_run_result(result, stdout)
