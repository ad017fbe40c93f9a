"""Sends Headrace's own log lines to the flow or task run that they belong to."""

import logging

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler


def send_logs_to_prefect() -> None:
    """Attach Prefect's log handler to the `headrace` logger. Calling this again changes nothing."""
    logger = logging.getLogger("headrace")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not any(isinstance(handler, APILogHandler) for handler in logger.handlers):
        handler = APILogHandler()
        handler.addFilter(lambda _: bool(TaskRunContext.get() or FlowRunContext.get()))
        logger.addHandler(handler)
