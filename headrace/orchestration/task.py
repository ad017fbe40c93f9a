"""The `@task` decorator, which makes a function a Prefect task in a flow run and leaves it plain elsewhere.

`--direct`, `inspect`, `status`, `init` and the ranks therefore run the same functions as a scheduled flow,
without the seconds that importing Prefect takes.
"""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import ParamSpec, TypeVar

from headrace.shards.parts import ListingRef
from headrace.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")

Label = Callable[..., str]
"""Computes a name from a task's arguments, which it gets by position."""


def task(name: str | Label, *, subject: Label) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declare a retryable task. The UI shows each of its runs as "NAME SUBJECT".

    A retry calls the function again from the start, so it must be idempotent. Prefect caches nothing: the
    store decides what is built again. Inside another task the function is called directly, so the rounds
    that `train` prepares do not become hundreds of task runs.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if "prefect.context" not in sys.modules:  # then there can be no flow run
                return function(*args, **kwargs)
            from headrace.orchestration import task_runs

            if not task_runs.is_called_by_flow():
                return function(*args, **kwargs)
            positional = signature(function).bind(*args, **kwargs).args
            task_name = name if isinstance(name, str) else name(*positional)
            return task_runs.create_task(function, task_name, subject(*positional))(*args, **kwargs)

        return call

    return decorate


def job_name(workspace: Workspace, *_: object) -> str:
    """Return the subject of a task that works on the whole job."""
    return workspace.job.name


def source_name(workspace: Workspace, parts: ListingRef, *_: object) -> str:
    """Return the subject of a task that works on the parts of one source."""
    return workspace.load_listing(parts)[1].name
