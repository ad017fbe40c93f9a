"""Keeps standard output for results, and sends everything else to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import TextIOWrapper
from typing import TextIO

from tqdm import tqdm

from headrace.strings.escape import escape_control_chars


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yields standard output. Meanwhile, what a plugin or library prints goes to standard error."""
    output = sys.stdout
    if isinstance(output, TextIOWrapper):  # a locale may lack some of the data's characters
        output.reconfigure(errors="backslashreplace")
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


class AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if record.name.startswith("headrace") or (is_warning and not record.name.startswith("prefect")):
            tqdm.write(
                ("warning: " if is_warning else "") + escape_control_chars(self.format(record)), sys.stderr
            )
