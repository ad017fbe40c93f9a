"""Cleans up after a run that has crashed, and limits how often it is started again."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import msgspec
from prefect import tags
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterId, FlowRunFilter, TaskRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from headrace.errors import DamagedFileError, HeadraceError
from headrace.orchestration.flow_runs import current_flow_run, is_started_by_automation
from headrace.orchestration.task_runs import WATCHED_TAG
from headrace.runs.history import History
from headrace.store.paths import write_file
from headrace.store.versions import Versioned, read_versioned

MAX_CRASHES = 3

_UNFINISHED = {"type": {"any_": ["PENDING", "RUNNING"]}}
_GONE = "Its process has ended without a word."


class _Holder(Versioned):
    flow_run: UUID


@contextmanager
def succeed_crashed_run(history: History) -> Iterator[None]:
    """Note this flow run as the one that holds the job's lock, which the caller has taken.

    A note that is still there is that of a run that was killed. All that it has left Running is ended. In
    case no run follows this one, its subflows are watched as it is.
    """
    path, run = history.folder / "flow_run.json", current_flow_run()
    assert run is not None
    with (
        suppress(FileNotFoundError, DamagedFileError, ObjectNotFound),
        get_client(sync_client=True) as client,
    ):
        killed = client.read_flow_run(read_versioned(path, _Holder).flow_run)
        _end_children(client, killed.id)
        if killed.id != run.id and killed.state and killed.state.is_running():  # a retry has the same id
            client.set_flow_run_state(killed.id, Crashed(message=_GONE), force=True)
    write_file(path, msgspec.json.encode(_Holder(run.id)))
    try:
        with tags(*{WATCHED_TAG}.intersection(run.tags)):
            yield
    finally:
        path.unlink(missing_ok=True)


def _end_children(client: SyncPrefectClient, parent: UUID) -> None:
    """Mark a dead flow run's tasks and subflows as crashed. A deployment's run has a process of its own."""
    subflows = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [parent]}, "state": _UNFINISHED})
    for subflow in client.read_flow_runs(flow_run_filter=subflows):
        if not subflow.deployment_id:
            _end_children(client, subflow.id)
            client.set_flow_run_state(subflow.id, Crashed(message=_GONE), force=True)
    tasks = {"flow_run_id": {"any_": [parent]}, "state": _UNFINISHED, "subflow_runs": {"exists_": False}}
    for task in client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(tasks)):
        client.set_task_run_state(task.id, Crashed(message=_GONE), force=True)


def check_crash_loop() -> None:
    """Fail this flow run if the automation started it and the runs before it all crashed.

    The automation in deployments/automations.yaml starts a new run after each crash. A failure ends that
    chain.
    """
    run = current_flow_run()
    if not (run and run.deployment_id and is_started_by_automation(run)):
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
