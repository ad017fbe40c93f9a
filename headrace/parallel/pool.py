"""The `mpire` pool that all steps of a run share."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any, TypeVar

from mpire import WorkerPool

from headrace.parallel import worker_logs

T = TypeVar("T")

Arguments = Sequence[tuple[Any, ...]]

PRELOAD = [f"headrace.steps.{name}" for name in ("parse", "hash_words", "augment", "stage")]
"""The modules that the fork server imports for all workers. `stage` brings `convert` and `tokenize`."""

_GRACE_SECONDS = 2.0
_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Starts on first use, so a run that builds nothing pays nothing. One worker means this process."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: WorkerPool | None = None

    def map(
        self, function: Callable[..., T], arguments: Arguments, label: str = "", *, model: bool = False
    ) -> Iterator[T]:
        """Yields results in order. If a worker raises or dies, this raises, and the next call starts anew.

        A function that runs a `model` uses all cores by itself, so a machine runs one call at a time.
        """
        if self.workers == 1 or model or not arguments:
            yield from (function(*each) for each in arguments)
            return
        if self._pool is None:
            # The flow's process has threads, so it must not fork. A fork server pays for the imports once.
            multiprocessing.set_forkserver_preload(["__main__", *PRELOAD])
            self._pool = WorkerPool(
                self.workers, start_method="forkserver", keep_alive=True, shared_objects=_WorkerStart()
            )
        try:
            for result, lines in _watched(self._pool, [(function, *each) for each in arguments]):
                worker_logs.replay_logs(lines)
                yield result
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._pool is not None:
            pool, self._pool = self._pool, None
            workers, queues = list(filter(None, pool._workers)), list(pool._worker_comms._task_queues)
            ending = threading.Thread(target=pool.terminate, daemon=True)
            if not _has_lost_a_worker(pool):
                ending.start()
                ending.join(_GRACE_SECONDS)
            for queue in queues:
                queue.cancel_join_thread()
            for worker in workers:
                with suppress(ValueError, AttributeError):  # it is closed, or has not started
                    worker.kill()


def _watched(pool: WorkerPool, calls: Arguments) -> Iterator[Any]:
    """A worker can be killed while it holds one of mpire's locks. mpire then hangs, so it gets a thread."""
    results: SimpleQueue[Any] = SimpleQueue()

    def collect() -> None:
        try:
            for result in pool.imap(_call, calls, chunk_size=1):
                results.put(result)
            results.put(None)
        except BaseException as error:
            results.put(error)

    threading.Thread(target=collect, daemon=True).start()
    lost = False
    while True:
        try:
            result = results.get(timeout=_GRACE_SECONDS)
        except Empty:
            if lost:
                raise RuntimeError("A pool worker died unexpectedly") from None
            lost = _has_lost_a_worker(pool)  # mpire's own report, which says more, may be on its way
            continue
        if isinstance(result, BaseException):
            raise result
        if result is None:
            return
        yield result


def _has_lost_a_worker(pool: WorkerPool) -> bool:
    with suppress(ValueError):  # one has not started, or mpire has closed it
        return bool(wait([worker.sentinel for worker in pool._workers if worker], 0))
    return False


class _WorkerStart:
    """Runs `_start_worker` on arrival. mpire's own hook waits for a task, which an idle worker never gets."""

    def __reduce__(self) -> tuple[Callable[[], bool], tuple[()]]:
        return _start_worker, ()


def _call(_started: bool, function: Callable[..., T], *arguments: Any) -> tuple[T, list[worker_logs.Line]]:
    try:
        with worker_logs.capture_logs() as lines, _stops_pass_through():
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
    gc.set_threshold(100_000)  # a part's records all live until it ends, so looking at them sooner is waste
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return True


def _exit_with_parent() -> None:
    while (parent := multiprocessing.parent_process()) is None:  # the worker is still starting
        time.sleep(0.01)
    parent.join()
    os._exit(1)
