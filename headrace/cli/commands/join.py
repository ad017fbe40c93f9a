"""`headrace join JOB --node N`: one further machine in multi-node training."""

import logging
import time
from typing import Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFile, JobFlags, Stdout
from headrace.errors import HeadraceError, JobError

log = logging.getLogger(__name__)


def join(
    job: JobFile,
    /,
    *,
    node: Annotated[int, POSITIVE, Parameter(help="This machine's node rank, from 1. The leader is 0.")],
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Run this node's ranks in every run that node 0 starts. A failed run is logged, and the wait resumes."""
    from headrace.job.file import load_job
    from headrace.training.launch import launch

    loaded_job = load_job(job, flags.overrides)
    execution = loaded_job.execution
    if node >= execution.nodes:
        raise JobError(f"--node {node}: the job has `train.nodes: {execution.nodes}`, counted from 0.")
    while True:
        log.info("Waiting for a run at %s.", execution.leader)
        try:
            steps = launch(loaded_job, None, node)
            log.info("The run has ended, after %d steps.", steps)
        except HeadraceError as error:
            log.warning("%s", error)
            time.sleep(1)  # the error may persist, so do not spin
