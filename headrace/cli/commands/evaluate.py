"""`headrace evaluate JOB`: a model's metrics on the job's held-out data."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout
from headrace.strings.urls import scheme


def evaluate(
    job: JobFile,
    /,
    *,
    model: Annotated[
        str | None, Parameter(metavar="M", help="A folder or hub name. Default: the job's model.")
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Run the evaluation flow, which prepares the data first, and print its `EvaluateResult`."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_evaluate_result
    from headrace.flows.evaluate import evaluate_job
    from headrace.models.resolve import find_model

    if model and not scheme(model):  # a relative path must not depend on the folder that the flow runs in
        model = find_model(model, Path.cwd()).location
    with flags.open_workspace(job) as workspace, set_up_flow(workspace, flags):
        if flags.direct:
            result = evaluate_job(workspace, model)
        else:
            from headrace.flows import pipeline

            parameters = flow_parameters(job, workspace, flags)
            result = pipeline.evaluate(**parameters, model=model, workers=flags.workers)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print_evaluate_result(result, stdout)
