"""Submits the groups of a Ray pool through `prefect-ray`, so that each is a task run in the UI."""

import os
from collections.abc import Callable
from contextvars import copy_context
from typing import Any
from urllib.parse import urlsplit

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.settings import get_current_settings

from headrace.orchestration.task_runs import escape_run_name
from headrace.parallel.ray import GroupResult, RayCluster, run_group


class PrefectRayCluster(RayCluster):
    """A `RayCluster` whose groups appear in Prefect's UI, provided that the nodes can reach the server."""

    def _submit(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Callable[[], GroupResult]:
        if not self._can_nodes_reach_server():
            return super()._submit(name, arguments, options)
        return copy_context().run(_submit_as_task, name, arguments, options)

    def _can_nodes_reach_server(self) -> bool:
        """Return False if the server listens only on loopback and a node is on another machine."""
        host = urlsplit(str(get_current_settings().api.url)).hostname
        are_all_local = all(node["NodeManagerHostname"] == os.uname().nodename for node in self._nodes())
        return are_all_local or host not in ("127.0.0.1", "localhost", "::1")


class _OpaqueArguments:
    """Hides a group's arguments from Prefect, which would walk through every list and dataclass in them."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


def clear_task_context() -> None:
    """Make Prefect forget the enclosing task run. This is the only use of a private part of Prefect."""
    TaskRunContext.__var__.set(None)  # type: ignore[arg-type]


def _run(group: _OpaqueArguments) -> GroupResult:
    return run_group(*group.arguments)


def _submit_as_task(
    name: str, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], GroupResult]:
    """Start a group as a Prefect task on Ray. Call it in a copy of the context, which it changes."""
    from prefect_ray.context import remote_options
    from prefect_ray.task_runners import RayTaskRunner

    # prefect-ray would send the enclosing task's context along, and its workspace cannot be pickled.
    clear_task_context()
    task = Task(
        _run, name="group", task_run_name=escape_run_name(name), cache_policy=NO_CACHE, persist_result=False
    )
    with RayTaskRunner() as runner, remote_options(**options):  # it uses the cluster's connection
        future = runner.submit(task, {"group": _OpaqueArguments(arguments)})
    result: Callable[[], GroupResult] = future.result
    return result
