"""Runs a cluster's groups through `prefect-ray`, so that each is a task run in the UI."""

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
from headrace.parallel.ray import Outcome, RayCluster, run_group


class PrefectRayCluster(RayCluster):
    def _submit(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Callable[[], Outcome]:
        if not self._nodes_reach_the_server():
            return super()._submit(name, arguments, options)
        return copy_context().run(_submit, name, arguments, options)

    def _nodes_reach_the_server(self) -> bool:
        """The private server listens on loopback alone."""
        host = urlsplit(str(get_current_settings().api.url)).hostname
        here = all(node["NodeManagerHostname"] == os.uname().nodename for node in self._nodes())
        return here or host not in ("127.0.0.1", "localhost", "::1")


class _Group:
    """Prefect walks through lists and data classes among a task's parameters, but not through this."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments


def _run(group: _Group) -> Outcome:
    return run_group(*group.arguments)


def _submit(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Callable[[], Outcome]:
    from prefect_ray.context import remote_options
    from prefect_ray.task_runners import RayTaskRunner

    TaskRunContext.__var__.set(None)  # type: ignore[arg-type]  # the step's parameters cannot travel
    task = Task(
        _run, name="group", task_run_name=escape_run_name(name), cache_policy=NO_CACHE, persist_result=False
    )
    with RayTaskRunner() as runner, remote_options(**options):  # it uses the cluster's connection
        future = runner.submit(task, {"group": _Group(arguments)})
    result: Callable[[], Outcome] = future.result
    return result
