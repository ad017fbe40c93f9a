"""The `mpire` pool that all steps of a run share."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from mpire import WorkerPool

from headrace import relaying

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Starts on first use, so a run that builds nothing pays nothing. One worker means this process."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: WorkerPool | None = None

    def map(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> Iterator[T]:
        """Yields results in order. If a worker raises or dies, this raises, and the next call starts anew."""
        if self.workers == 1 or not arguments:
            yield from (function(*each) for each in arguments)
            return
        if self._pool is None:
            # The flow's process has threads, so it must not fork. A fork server pays for the imports once.
            multiprocessing.set_forkserver_preload(["__main__", "headrace.steps"])
            self._pool = WorkerPool(
                self.workers, start_method="forkserver", keep_alive=True, shared_objects=_WorkerStart()
            )
        try:
            for result, lines in self._pool.imap(
                _call, [(function, *each) for each in arguments], chunk_size=1
            ):
                relaying.relay(lines)
                yield result
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.terminate()
            self._pool = None


class _WorkerStart:
    """Runs `_start_worker` on arrival. mpire's own hook waits for a task, which an idle worker never gets."""

    def __reduce__(self) -> tuple[Callable[[], bool], tuple[()]]:
        return _start_worker, ()


def _call(_started: bool, function: Callable[..., T], *arguments: Any) -> tuple[T, list[relaying.Line]]:
    try:
        with relaying.kept() as lines, _stops_pass_through():
            result = function(*arguments)
    except Exception as error:
        for _, text in lines[-20:]:
            error.add_note(text)
        raise
    return result, lines


class _Stop(BaseException):
    """Carries an exception past every `except Exception`."""


@contextmanager
def _stops_pass_through() -> Iterator[None]:
    """mpire stops a worker with an ordinary exception, which a step could store as a record's fault."""
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _STOP_SIGNALS}

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except Exception as error:
            raise _Stop(error) from None

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    except _Stop as stop:
        raise stop.args[0] from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _start_worker() -> bool:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the pool already has a process on each core
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return True


def _exit_with_parent() -> None:
    while (parent := multiprocessing.parent_process()) is None:  # the worker is still starting
        time.sleep(0.01)
    parent.join()
    os._exit(1)
