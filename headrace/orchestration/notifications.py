"""Announces a failed run or a refused model through the job's Prefect notification block."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import get_run_logger
from prefect.blocks.core import Block
from prefect.runtime import flow_run

from headrace.job import Job

log = logging.getLogger(__name__)


def notify(job: Job, subject: str, body: str) -> None:
    """Send a message with a link to the flow run, if the job has `notify`. A failure to send only warns."""
    if job.notify:
        try:
            block: Any = Block.load(job.notify, _sync=True)  # type: ignore[call-arg]
            block.notify(f"{body}\n{flow_run.ui_url or ''}".strip(), f"{job.name}: {subject}")
        except Exception as error:  # its message may hold the block's secret URL, so only its type is logged
            log.warning(
                "notify: the block %s is missing or did not send (%s).", job.notify, type(error).__name__
            )


@contextmanager
def notify_on_failure(job: Job) -> Iterator[None]:
    """Log and announce an error that leaves the block, and let it propagate."""
    try:
        yield
    except Exception as error:
        get_run_logger().error("%s", str(error) or repr(error))  # in plain words, before Prefect's traceback
        notify(job, "the run failed", str(error) or repr(error))
        raise
