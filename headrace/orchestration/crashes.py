"""Limits how often a run is started again after a crash."""

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterId, FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.context import FlowRunContext

from headrace.errors import HeadraceError

MAX_CRASHES = 3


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
            limit=MAX_CRASHES,
        )
    if sum(bool(previous.state and previous.state.is_crashed()) for previous in previous_runs) == MAX_CRASHES:
        raise HeadraceError(
            f"The last {MAX_CRASHES} runs crashed, so this one stops. The next scheduled run tries again."
        )
