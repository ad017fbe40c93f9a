"""The flow run that this code is in, and the one above it."""

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext


def current_flow_run() -> FlowRun | None:
    context = FlowRunContext.get()
    return context.flow_run if context else None


def is_deployed() -> bool:
    """Return whether this very flow run is a deployment's, and not a command's or a subflow."""
    return bool((run := current_flow_run()) and run.deployment_id)


def is_started_by_automation(run: FlowRun) -> bool:
    """Return whether an automation has created the run, as ours does after a crash."""
    return bool(run.created_by and run.created_by.type == "AUTOMATION")


def find_top_run() -> UUID | None:
    """Return the id of the pipeline that this flow run works for, or else its own."""
    run = current_flow_run()
    if run and run.parent_task_run_id:
        with suppress(Exception), get_client(sync_client=True) as client:
            return client.read_task_run(run.parent_task_run_id).flow_run_id
    return run.id if run else None
