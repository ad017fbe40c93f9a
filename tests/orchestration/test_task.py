"""The `@task` decorator, on a real Prefect server."""

from contextvars import copy_context

import prefect as prefect_library
from prefect.context import TaskRunContext

from headrace.orchestration.ray import clear_task_context
from headrace.orchestration.task import task


def task_run_name():
    context = TaskRunContext.get()
    return context and context.task_run.name


@task("inner", subject=str)
def inner(subject):
    return task_run_name()


@task("outer", subject=str)
def outer(subject):
    return inner("nested")


@prefect_library.flow
def calling(function, *arguments):
    return function(*arguments)


def test_outside_a_flow_a_task_is_a_plain_call():
    assert inner("a") is None


def test_in_a_flow_a_task_run_is_named_after_its_subject_whatever_that_holds(prefect):
    assert calling(inner, "{a}.jsonl") == "inner {a}.jsonl"


def test_a_task_takes_keywords_that_its_subject_does_not_know(prefect):
    assert calling(lambda: inner(subject="a")) == "inner a"


def test_inside_a_task_another_is_a_plain_call(prefect):
    assert calling(outer, "a") == "outer a"


def test_a_flow_that_a_users_task_calls_still_has_its_tasks(prefect):
    users_task = prefect_library.task(lambda: calling(inner, "a"), name="user")
    assert calling(users_task) == "inner a"


def test_prefects_private_context_variable_can_still_be_cleared(prefect):
    def cleared():
        clear_task_context()
        return task_run_name()

    @task("step", subject=str)
    def step(subject):
        return copy_context().run(cleared), task_run_name()

    assert calling(step, "a") == (None, "step a")
