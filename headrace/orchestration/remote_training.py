"""Runs training as another deployment, such as one on a GPU pool, and limits restarts after crashes."""

import logging
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterId, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment

from headrace.errors import HeadraceError

log = logging.getLogger(__name__)

_MAX_CRASHES = 3


class TrainingCancelled(BaseException):
    """Someone cancelled the training run. It is no `Exception`, so that no failure is announced."""


def run_training_deployment(deployment: str, parameters: dict[str, Any]) -> None:
    """Run the deployment and wait for it. A run that crashes is started again, and resumes."""
    for _ in range(_MAX_CRASHES):
        child = run_deployment(deployment, parameters=parameters, poll_interval=2)
        assert isinstance(child, FlowRun)
        assert child.state is not None
        if child.state.is_completed():
            return
        if child.state.is_cancelled():
            raise TrainingCancelled(f"The training run '{child.name}' was cancelled.")
        if not child.state.is_crashed():
            raise HeadraceError(f"The training run '{child.name}' failed: {child.state.message}")
        log.warning("The training run '%s' crashed: %s", child.name, child.state.message)
    raise HeadraceError(f"Training has crashed {_MAX_CRASHES} times in a row, so it is not started again.")


def check_crash_loop() -> None:
    """Fail this flow run if the automation started it and the runs before it all crashed.

    The automation in deployments/automations.yaml starts a new run after each crash. A failure ends that
    chain.
    """
    context = FlowRunContext.get()
    run = context and context.flow_run
    if not (run and run.deployment_id and run.created_by and run.created_by.type == "AUTOMATION"):
        return
    with get_client(sync_client=True) as client:
        previous_runs = client.read_flow_runs(
            deployment_filter=DeploymentFilter(id=DeploymentFilterId(any_=[run.deployment_id])),
            flow_run_filter=FlowRunFilter.model_validate(
                {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
            ),
            sort=FlowRunSort.START_TIME_DESC,
            limit=_MAX_CRASHES,
        )
    if (
        sum(bool(previous.state and previous.state.is_crashed()) for previous in previous_runs)
        == _MAX_CRASHES
    ):
        raise HeadraceError(
            f"The last {_MAX_CRASHES} runs crashed, so this one stops. The next scheduled run tries again."
        )
