"""`headrace evaluate JOB`: a model's metrics on the job's held-out data."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout, as_converter, parse_positive_float
from headrace.strings.urls import scheme


def evaluate(
    job: JobFile,
    /,
    *,
    model: Annotated[
        str | None,
        Parameter(
            metavar="M",
            help="A folder, hub name or checkpoint, or an OpenAI-compatible URL. Default: the job's model.",
        ),
    ] = None,
    model_name: Annotated[
        str | None,
        Parameter(metavar="NAME", help="The model on that server. Default: the only one it lists."),
    ] = None,
    api_key: Annotated[
        str | None,
        Parameter(
            metavar="REFERENCE",
            help="Where the server's key is: env://VARIABLE or secret://BLOCK. Default: OPENAI_API_KEY.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        Parameter(
            converter=as_converter(parse_positive_float),
            metavar="SECONDS",
            help="How long to wait for one reply of the server. Default: 120.",
        ),
    ] = None,
    no_cache: Annotated[
        bool, Parameter(help="Ask the server again for the replies that are cached.")
    ] = False,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Run the evaluation flow, which prepares the data first, and print its `EvaluateResult`."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_evaluate_result
    from headrace.flows.evaluate import choose_model, evaluate_job
    from headrace.models.resolve import find_model
    from headrace.steps.checkpoint_model import is_checkpoint

    if model and not scheme(model):  # a relative path must not depend on the folder that the flow runs in
        model = str(Path(model).resolve()) if is_checkpoint(model) else find_model(model, Path.cwd()).location
    with flags.open_workspace(job) as workspace:
        chosen = choose_model(workspace.job, model, model_name, api_key, timeout, no_cache)
        with set_up_flow(workspace, flags):
            if flags.direct:
                result = evaluate_job(workspace, chosen)
            else:
                from headrace.flows import pipeline

                result = pipeline.evaluate(
                    **flow_parameters(job, workspace, flags),
                    model=model,
                    workers=flags.workers,
                    model_name=model_name,
                    api_key=api_key,
                    timeout=timeout,
                    no_cache=no_cache,
                )
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print_evaluate_result(result, stdout)
