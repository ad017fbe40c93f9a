"""`headrace prepare JOB`: from the sources to shards and their manifest."""

import json

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout


def prepare(job: JobFile, /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout) -> None:
    """Run the preparation flow, and print its `PrepareResult`."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_prepare_result
    from headrace.flows.prepare import prepare_job

    with flags.open_workspace(job) as workspace, set_up_flow(workspace, flags):
        if flags.direct:
            result = prepare_job(workspace)
        else:
            from headrace.flows import pipeline

            result = pipeline.prepare(**flow_parameters(job, workspace, flags), workers=flags.workers)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print_prepare_result(result, stdout)
