"""Carries what a pool worker logs or prints to the process that started it, and from there to the UI."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

LogLine = tuple[int, str]
"""A log level and a message."""

log = logging.getLogger(__name__)

_MAX_LINES = 200


class _ListHandler(logging.Handler):
    def __init__(self, lines: list[LogLine]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))


@contextmanager
def capture_logs() -> Iterator[list[LogLine]]:
    """Yield a list that holds, once the block ends, what was logged or printed in it.

    Headrace's own lines are captured from INFO up, and those of other libraries from WARNING up.
    """
    lines: list[LogLine] = []
    handler, printed = _ListHandler(lines), io.StringIO()
    logging.getLogger("headrace").setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    try:
        with redirect_stdout(printed):
            yield lines
    finally:
        logging.getLogger().removeHandler(handler)
        lines += [(logging.INFO, line) for line in printed.getvalue().splitlines()]
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [(logging.INFO, f"and {len(lines) - _MAX_LINES:,} more lines for this part")]


def replay_logs(lines: list[LogLine]) -> None:
    """Log, in this process, the lines that a worker captured."""
    for level, text in lines:
        log.log(level, "%s", text)
