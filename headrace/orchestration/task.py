"""Wraps a step in a Prefect task. The store decides what is cached; Prefect retries and shows."""

import logging
import os
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import TaskRunContext

from headrace import progress
from headrace.orchestration.progress import ProgressArtifacts

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger(__name__)

RETRY_DELAYS = (2.0, 10.0, 60.0)

finished_runs: list[UUID] = []
"""The task runs that ended in this process. A private server stays up until it has recorded them."""


def as_task(step: Callable[P, T], named: Callable[..., tuple[str, str]]) -> Callable[P, T]:
    """`named` takes the step's arguments, and gives the task's name and what this run works on."""

    @wraps(step)
    def noted(*args: P.args, **kwargs: P.kwargs) -> T:
        context = TaskRunContext.get()
        assert context is not None
        try:
            with progress.watch_progress(ProgressArtifacts()):
                return step(*args, **kwargs)
        finally:
            finished_runs.append(context.task_run.id)

    @wraps(step)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        delays = _retry_delays()
        name, subject = named(*args, **kwargs)
        options: dict[str, Any] = {
            "name": name,
            "task_run_name": f"{name} {subject}".replace("{", "{{").replace("}", "}}"),
            "retries": len(delays),
            "retry_delay_seconds": delays,
            "retry_condition_fn": _is_passing,
        }
        task: Callable[P, T] = Task(noted, cache_policy=NO_CACHE, persist_result=False, **options)
        return task(*args, **kwargs)

    return run


def _retry_delays() -> list[float]:
    given = os.environ.get("HEADRACE_RETRY_DELAYS")
    return list(RETRY_DELAYS) if given is None else [float(each) for each in given.split(",") if each.strip()]


def _is_passing(_: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    passing = bool(getattr(error, "retry", True))
    if passing:
        log.warning("%s failed, and will be tried again: %s", run.name, str(error) or repr(error))
    return passing
