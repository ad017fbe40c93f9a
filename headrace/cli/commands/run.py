"""`headrace run JOB`: the whole pipeline, from the sources to a promoted model."""

import json
import logging
from functools import partial

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, NoPromote, Stdout

log = logging.getLogger(__name__)


def run(
    job: JobFile, /, *, no_promote: NoPromote = False, flags: JobFlags = NO_FLAGS, stdout: Stdout
) -> None:
    """Run the pipeline flow, which finishes an unfinished run if there is one, and print its `RunResult`."""
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.cli.summary import print_run_result
    from headrace.flows.run import run_job
    from headrace.flows.train import train_job
    from headrace.runs.unfinished import UnfinishedRun

    with flags.open_workspace(job) as workspace:
        needs_sources = not UnfinishedRun(workspace).manifest()
        with set_up_flow(workspace, flags, needs_sources=needs_sources):
            if flags.direct:
                if workspace.job.notify:
                    log.warning("notify: the block is on a Prefect server, so with --direct nothing is sent.")
                result = run_job(workspace, train=partial(train_job, may_promote=not no_promote))
            else:
                from headrace.flows import pipeline

                parameters = flow_parameters(job, workspace, flags)
                result = pipeline.pipeline(**parameters, workers=flags.workers, promote=not no_promote)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print_run_result(result, stdout)
