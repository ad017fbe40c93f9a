"""Interrupts the main thread after a time, wherever it is: computing, or waiting for a socket or a child."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from headrace.errors import TimeLimitError

log = logging.getLogger(__name__)

_SIGNAL = signal.SIGUSR2  # Prefect and others use SIGALRM
_REPEAT_SECONDS = 60
"""Work that goes on after the first interruption, such as the next export, is interrupted again."""


class TimeIsUp(BaseException):
    """It is no `Exception`, so that no code takes it for a fault of the record or the request in hand."""


@contextmanager
def as_time_limit_error() -> Iterator[None]:
    """Turn `TimeIsUp` into an ordinary failure, which Prefect would otherwise record as a crash."""
    try:
        yield
    except TimeIsUp as interruption:
        raise TimeLimitError(str(interruption)) from None


@contextmanager
def limit_time(limit: timedelta | None) -> Iterator[None]:
    """Raise `TimeLimitError` if the block takes longer. Within another such block, that one's limit holds."""
    if limit is None or isinstance(signal.getsignal(_SIGNAL), _Alarm):
        yield
    elif threading.current_thread() is not threading.main_thread():
        log.warning("time_limit: only the main thread can be interrupted, so this run has no limit.")
        yield
    else:
        alarm = _Alarm(limit)
        previous = signal.signal(_SIGNAL, alarm)
        thread = threading.Thread(target=alarm.ring, daemon=True)
        with as_time_limit_error():
            try:
                thread.start()
                yield
            finally:
                alarm.is_off.set()
                thread.join()
                signal.signal(_SIGNAL, previous)


class _Alarm:
    """Both the sender of the signal, and its handler."""

    def __init__(self, limit: timedelta) -> None:
        self._limit = limit
        self.is_off = threading.Event()

    def ring(self) -> None:
        seconds = self._limit.total_seconds()
        while not self.is_off.wait(seconds):
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            seconds = _REPEAT_SECONDS

    def __call__(self, *_: object) -> None:
        if not self.is_off.is_set():
            raise TimeIsUp(
                f"The run has reached its `time_limit` of {self._limit}. The next one continues from "
                "what is saved."
            )
