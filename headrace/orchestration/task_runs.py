"""Runs a function as a Prefect task, with retries for transient errors and progress in the UI."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext, TagsContext, TaskRunContext

from headrace.errors import conceal_errors
from headrace.orchestration.progress import ProgressArtifacts
from headrace.parallel.time_limit import as_time_limit_error
from headrace.progress import watch_progress
from headrace.strings.references import conceal

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger(__name__)

WATCHED_TAG = "headrace"
"""The tag of the flow runs whose heartbeats deployments/automations.yaml watches."""

_RETRY_DELAYS = (2.0, 10.0, 60.0)

_collected: ContextVar[list[UUID] | None] = ContextVar("collected_task_runs", default=None)


@contextmanager
def collect_task_runs() -> Iterator[list[UUID]]:
    """Yield a list that receives the id of each task run that ends within the block."""
    ids: list[UUID] = []
    token = _collected.set(ids)
    try:
        yield ids
    finally:
        _collected.reset(token)


def is_called_by_flow() -> bool:
    """Return whether the caller is in a flow run, and not in one of that run's tasks."""
    flow, task = FlowRunContext.get(), TaskRunContext.get()
    if flow is None or flow.flow_run is None:
        return False
    return task is None or task.task_run.flow_run_id != flow.flow_run.id  # a user's task may call our flow


def create_task(function: Callable[P, T], name: str, subject: str) -> Callable[P, T]:
    """Wrap `function` in a Prefect task whose run is named "NAME SUBJECT"."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        context = TaskRunContext.get()
        assert context is not None
        try:
            with watch_progress(ProgressArtifacts()), conceal_errors(), as_time_limit_error():
                return function(*args, **kwargs)
        finally:
            if (ids := _collected.get()) is not None:
                ids.append(context.task_run.id)

    delays = _retry_delays()
    options: dict[str, Any] = {
        "name": name,
        "task_run_name": escape_run_name(f"{name} {subject}"),
        "retries": len(delays),
        "retry_delay_seconds": delays,
        "retry_condition_fn": _is_transient,
    }
    prefect_task = Task(run, cache_policy=NO_CACHE, persist_result=False, **options)

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # A task with a tag asks the server for a concurrency slot, and so could not start while that is away.
        with TagsContext(current_tags=TagsContext.get().current_tags - {WATCHED_TAG}):
            return prefect_task(*args, **kwargs)

    return call


def escape_run_name(name: str) -> str:
    """Conceal secrets in a task run's name, and escape its braces: Prefect treats it as a format string."""
    return conceal(name).replace("{", "{{").replace("}", "}}")


def _retry_delays() -> list[float]:
    configured = os.environ.get("HEADRACE_RETRY_DELAYS")
    if configured is None:
        return list(_RETRY_DELAYS)
    return [float(delay) for delay in configured.split(",") if delay.strip()]


def _is_transient(_: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    """Return whether a failed run is worth retrying. Every error is, unless its class says otherwise."""
    error = state.data
    is_transient = bool(getattr(error, "retry", True))
    if is_transient:
        log.warning("%s failed, and will be tried again: %s", run.name, str(error) or repr(error))
    return is_transient
