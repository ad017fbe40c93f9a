"""Ends a flow run in a state whose name and message say what came of it."""

from datetime import UTC, datetime, timedelta
from typing import Any

from prefect import get_run_logger
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.states import Cancelled, Completed

from headrace.orchestration.flow_runs import current_flow_run, is_started_by_automation
from headrace.orchestration.notifications import Announcer
from headrace.reports import night
from headrace.reports.results import ExportResult, TrainResult
from headrace.strings.references import conceal

_QUIET_TIME = timedelta(hours=1)
"""A run that is skipped this soon after another is not told of, since a schedule may fire every minute."""


def complete(result: TrainResult) -> Any:
    """Return the state Promoted, Refused, Held or Unchanged. Whoever has called the flow gets `result`."""
    failures = [night.describe_export(export) for export in result["exports"] if export["error"]]
    message = conceal(" ".join([night.describe_outcome(result), *failures]))
    return _end_in(Completed(name=result["outcome"].capitalize(), message=message, data=result)) or result


def end_exports(result: ExportResult) -> Any:
    """Return the state ExportFailed if any has, and else just the result."""
    failures = " ".join(night.describe_export(export) for export in result["exports"] if export["error"])
    return (failures and _end_in(Completed(name="ExportFailed", message=failures, data=result))) or result


def skip(announcer: Announcer) -> State[Any] | None:
    """Return the state Skipped, for a run that is due while another of its job is at work."""
    run, message = current_flow_run(), "An earlier run of this job is still at work, so this one is skipped."
    assert run is not None
    get_run_logger().warning(message)
    # One that an automation has started was to continue a run which turns out to be alive.
    if not is_started_by_automation(run):
        announcer.emit("skipped", message)
        recent = {
            "deployment_id": {"any_": [run.deployment_id]},
            "state": {"name": {"any_": ["Skipped"]}},
            "start_time": {"after_": datetime.now(UTC) - _QUIET_TIME},
        }
        with get_client(sync_client=True) as client:
            earlier = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(recent), limit=1)
        if not earlier:
            announcer.send(["skipped"], "a run was skipped", message)
    return _end_in(Cancelled(name="Skipped", message=message))


def _end_in(state: State[Any]) -> State[Any] | None:
    """Emit the event of the state's type, and return the state. Outside a flow run, return None.

    The server names its own event after the state's name. Automations that wait for `Completed` must still
    get theirs: release 0.1.0's would otherwise mark the run as crashed.
    """
    if not (run := current_flow_run()):
        return None
    resource = {
        "prefect.resource.id": f"prefect.flow-run.{run.id}",
        "prefect.resource.name": run.name,
        "prefect.state-type": state.type.value,
        "prefect.state-name": str(state.name),
    }
    emit_event(f"prefect.flow-run.{state.type.value.capitalize()}", resource)
    return state
