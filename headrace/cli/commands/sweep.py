"""`headrace sweep JOB --set KEY=A,B`: trains a variant for each combination of values, and ranks them."""

import json
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout


# The parameter is not named `job`, since the job is only valid with one value for each key.
def sweep(
    job_file: Annotated[JobFile, Parameter(name="JOB")], /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout
) -> None:
    """Run the sweep flow, and print its `SweepResult`."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_sweep_result
    from headrace.flows.sweep import open_variant, sweep_job
    from headrace.job.variants import expand_variants

    variants = expand_variants(flags.overrides)
    with replace(flags, overrides=tuple(variants[0].overrides)).open_workspace(job_file) as workspace:
        for variant in variants:  # a bad value shows now, and not after hours
            open_variant(workspace, variant.overrides)
        with set_up_flow(workspace, flags):
            if flags.direct:
                result = sweep_job(workspace, variants)
            else:
                from headrace.flows import pipeline

                result = pipeline.sweep(**flow_parameters(job_file, workspace, flags), workers=flags.workers)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        first = variants[0]
        print_sweep_result(result, [each for each in first.overrides if each not in first.varied], stdout)
