"""Runs training as another deployment, such as one on a GPU pool."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.states import Cancelling

from headrace.errors import HeadraceError
from headrace.job.carried import save_copy
from headrace.job.named_files import can_be_carried, find_named_files
from headrace.orchestration.crashes import MAX_CRASHES
from headrace.parallel.time_limit import TimeIsUp
from headrace.reports.night import identify_run
from headrace.reports.results import TrainResult, load_train_result
from headrace.runs.history import history_of
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_FAILURE_PREFIX = re.compile(r"^Flow run encountered an exception: (HeadraceError: |JobError: )?")


class TrainingCancelled(BaseException):
    """Someone cancelled the training run. It is no `Exception`, so that no failure is announced."""


def train_remotely(
    workspace: Workspace,
    deployment: str,
    job_file: str,
    manifest: StorePath,
    *,
    promote: bool,
    files: str | None,
) -> TrainResult:
    """Have the deployment train on a manifest, and return its result. `files` is the pipeline's parameter."""
    job, history = workspace.job, history_of(workspace)
    parameters: dict[str, Any] = {
        "job": job_file,
        "manifest": str(manifest),
        "store": str(workspace.store.root),
        "overrides": list(job.overrides),
    }
    # A deployment that release 0.1.0 made refuses a parameter that it does not know.
    if not promote:
        parameters["promote"] = False
    if files and job.origin:
        parameters["files"] = files
    elif files:  # the job may have been edited since it was deployed, and the other worker must have the same
        named = find_named_files(job, with_sources=False).files
        parameters["files"] = (
            save_copy(workspace.store.root, job.folder, named) if can_be_carried(job) else None
        )
    earlier = history.decisions()
    _run_deployment(deployment, parameters, is_decided=lambda: bool(history.decisions() - earlier))
    result = load_train_result(history)
    record = history.record(identify_run(result))
    if record and (record.run, record.time) not in earlier:  # an attempt that crashed later may have decided
        result["outcome"] = record.decision.outcome
    return result


def _run_deployment(deployment: str, parameters: dict[str, Any], is_decided: Callable[[], bool]) -> None:
    """Run the deployment and wait for it. A run that crashes is started again, and resumes."""
    for _ in range(MAX_CRASHES):
        started = run_deployment(deployment, parameters=parameters, timeout=0)
        assert isinstance(started, FlowRun)
        child = _wait_for(started, is_decided)
        assert child.state is not None
        if child.state.is_completed():
            return
        if child.state.is_cancelled():
            raise TrainingCancelled(f"The training run '{child.name}' was cancelled.")
        if not child.state.is_crashed():
            cause = _FAILURE_PREFIX.sub("", child.state.message or "")
            raise HeadraceError(f"The training run '{child.name}' failed: {cause}")
        cause = child.state.message or ""
        log.warning("The training run '%s' crashed: %s", child.name, cause)
    raise HeadraceError(
        f"Training has crashed {MAX_CRASHES} times in a row, so it is not started again: {cause}"
    )


def _wait_for(child: FlowRun, is_decided: Callable[[], bool]) -> FlowRun:
    """Return the run once it has ended, however long the server is away.

    At the time limit it is cancelled, unless it has its verdict. Its own limit then ends a slow export.
    """
    with get_client(sync_client=True) as client:
        while not (child.state and child.state.is_final()):
            try:
                time.sleep(_POLL_SECONDS)
                with suppress(httpx.TransportError):
                    child = client.read_flow_run(child.id)
            except TimeIsUp as interruption:
                if not is_decided():
                    client.set_flow_run_state(child.id, Cancelling(message=str(interruption)))
                    raise
    return child
