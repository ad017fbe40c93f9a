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
def reserve_stdout() -> Iterator[TextIO]:
    """Yield the real standard output, and meanwhile send what plugins or libraries print to stderr."""
    stdout = sys.stdout
    if isinstance(stdout, TextIOWrapper):  # the locale may lack some of the data's characters
        stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(sys.stderr):
        yield stdout


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print log records on standard error until the block ends."""
    # Prefect adds no console handler if the root logger has one with a formatter and a public class name.
    handler = TqdmHandler()
    handler.setFormatter(logging.Formatter())
    logging.getLogger("headrace").setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


class TqdmHandler(logging.Handler):
    """Prints Headrace's records, and the warnings of libraries other than Prefect, above progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if record.name.startswith("headrace") or (is_warning and not record.name.startswith("prefect")):
            prefix = "warning: " if is_warning else ""
            tqdm.write(prefix + escape_control_chars(self.format(record)), sys.stderr)
