"""Keeps standard output for results, and sends everything else to standard error."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

from rich.console import Console
from tqdm import tqdm

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Data must not be able to drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yields standard output. Meanwhile, what a plugin or library prints goes to standard error."""
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        yield output


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Prefect adds no console output beside a handler with a formatter and a public class name."""
    handler = AboveBars()
    handler.setFormatter(logging.Formatter())
    logging.getLogger("headrace").setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


class PipedConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # `rich` would exit with 1, though `| head` is no fault


class AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if record.name.startswith("headrace") or (is_warning and not record.name.startswith("prefect")):
            tqdm.write(("warning: " if is_warning else "") + printable(self.format(record)), sys.stderr)
