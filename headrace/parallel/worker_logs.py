"""Carries what a pool worker logs or prints to the process that started it, and so to the UI."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

Line = tuple[int, str]
"""(level, text)"""

log = logging.getLogger(__name__)

_MOST_LINES = 200


class _Keeper(logging.Handler):
    def __init__(self, lines: list[Line]) -> None:
        super().__init__()
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))


@contextmanager
def capture_logs() -> Iterator[list[Line]]:
    """For one part. Libraries' lines count from warnings up."""
    lines: list[Line] = []
    keeper, printed = _Keeper(lines), io.StringIO()
    logging.getLogger("headrace").setLevel(logging.INFO)
    logging.getLogger().addHandler(keeper)
    try:
        with redirect_stdout(printed):
            yield lines
    finally:
        logging.getLogger().removeHandler(keeper)
        lines += [(logging.INFO, line) for line in printed.getvalue().splitlines()]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [
                (logging.INFO, f"and {len(lines) - _MOST_LINES:,} more lines for this part")
            ]


def replay_logs(lines: list[Line]) -> None:
    for level, text in lines:
        log.log(level, "%s", text)
