"""The `mpire` process pool that all steps of a command share.

This is the only module that uses mpire's private attributes, which it needs to survive a killed worker.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.parallel import worker_logs
from headrace.parallel.allocator import keep_freed_memory
from headrace.parallel.machine import available_cores

if TYPE_CHECKING:
    from mpire import WorkerPool

T = TypeVar("T")

Arguments = Sequence[tuple[Any, ...]]
"""The positional arguments of each call."""

PRELOAD = [f"headrace.steps.{name}" for name in ("parse", "topics", "hash_words", "augment", "stage")]
"""The modules that the fork server imports for all workers. `stage` brings `convert` and `tokenize`."""

_CALLS_PER_WORKER = 8
_GRACE_SECONDS = 2.0
_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP)


class Pool:
    """A pool of worker processes. With one worker, calls run in this process.

    The workers start on first use, so a command that builds nothing pays nothing for them.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: WorkerPool | None = None

    def map(
        self, function: Callable[..., T], arguments: Arguments, label: str = "", *, runs_model: bool = False
    ) -> Iterator[T]:
        """Call `function` with each tuple of arguments, and yield the results in order.

        If a worker raises or dies, this raises, and the next call starts new workers. A function that runs a
        model uses all cores by itself, so with `runs_model` a machine runs one call at a time.
        """
        if self.workers == 1 or runs_model or not arguments:
            yield from (function(*call) for call in arguments)
            return
        if self._pool is None:
            self._pool = _create_worker_pool(self.workers)
        try:
            for result, lines in _imap_with_liveness_check(
                self._pool, [(function, *call) for call in arguments]
            ):
                worker_logs.replay_logs(lines)
                yield result
        except BaseException:
            self.close()
            raise

    def split(self, items: Iterable[T]) -> Iterator[list[T]]:
        """Yield as many items at a time as keep the workers busy, so that not all are in memory."""
        workers = self.workers or available_cores()  # a cluster without a limit has 0
        remaining = iter(items)
        while chunk := list(islice(remaining, _CALLS_PER_WORKER * workers)):
            yield chunk

    def close(self) -> None:
        """Stop the workers. Those that mpire cannot stop within a grace period are killed."""
        if self._pool is not None:
            pool, self._pool = self._pool, None
            workers, comms = list(filter(None, pool._workers)), pool._worker_comms
            queues = list(filter(None, [*comms._task_queues, comms._results_queue]))
            terminator = threading.Thread(target=type(pool).terminate, args=(pool,), daemon=True)
            if not any(_exit_codes(pool)):  # a worker that was killed may hold a lock that mpire needs
                terminator.start()
                terminator.join(_GRACE_SECONDS)
            for queue in queues:
                queue.cancel_join_thread()  # or this process would wait at its exit for a dead reader or lock
            for worker in workers:
                with suppress(ValueError, AttributeError):  # it is closed, or has not started
                    worker.kill()


def _create_worker_pool(workers: int) -> WorkerPool:
    """Return an mpire pool that leaves it to `Pool.close` to stop the workers."""
    from mpire import WorkerPool  # a command that starts no worker does not pay for it

    # The flow's process has threads, so it must not fork. A fork server pays for the imports once.
    multiprocessing.set_forkserver_preload(["__main__", "mpire", *PRELOAD])
    pool = WorkerPool(
        workers, start_method="forkserver", keep_alive=True, shared_objects=_WorkerInitializer()
    )
    # mpire calls this before it raises an error. It never returns if a worker was killed while it sent a
    # result, and it closes the process objects, which hides that a worker has died.
    pool.terminate = lambda: None
    return pool


def _imap_with_liveness_check(pool: WorkerPool, calls: Arguments) -> Iterator[Any]:
    """Yield the results of `pool.imap`, and raise if a worker dies.

    mpire hangs if a worker is killed while it holds one of mpire's locks, so `imap` runs on a thread that can
    be abandoned.
    """
    results: SimpleQueue[Any] = SimpleQueue()

    def collect() -> None:
        try:
            for result in pool.imap(_call, calls, chunk_size=1):
                results.put(result)
            results.put(None)
        except BaseException as error:
            results.put(error)

    threading.Thread(target=collect, daemon=True).start()
    saw_dead_worker = False
    while True:
        try:
            result = results.get(timeout=_GRACE_SECONDS)
        except Empty:
            if saw_dead_worker:
                raise RuntimeError("A pool worker died unexpectedly") from None
            saw_dead_worker = bool(_exit_codes(pool))  # mpire's report, which says more, may be on its way
            continue
        if isinstance(result, BaseException):
            raise result
        if result is None:
            return
        yield result


def _exit_codes(pool: WorkerPool) -> list[int]:
    """Return the exit code of each worker that has ended."""
    return [worker.exitcode for worker in pool._workers if worker and worker.exitcode is not None]


class _WorkerInitializer:
    """Calls `_initialize_worker` when a worker unpickles it.

    mpire's own `worker_init` runs only before the first task, which an idle worker never gets.
    """

    def __reduce__(self) -> tuple[Callable[[], bool], tuple[()]]:
        return _initialize_worker, ()


def _call(_started: bool, function: Callable[..., T], *arguments: Any) -> tuple[T, list[worker_logs.LogLine]]:
    """Run one call in a worker, and return its result with the captured logs."""
    try:
        with worker_logs.capture_logs() as lines, _protect_stop_signals():
            result = function(*arguments)
    except Exception as error:
        for _, text in lines[-20:]:
            error.add_note(text)
        raise
    return result, lines


class _StopWorker(BaseException):
    """Carries mpire's request to stop past every `except Exception`."""


@contextmanager
def _protect_stop_signals() -> Iterator[None]:
    """Keep a step from catching the exception by which mpire stops a worker.

    It is an ordinary `Exception`, which a step could otherwise cache as the reason why a record is invalid.
    """
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _STOP_SIGNALS}

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[number](number, frame)
        except Exception as error:
            raise _StopWorker(error) from None

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    except _StopWorker as stop:
        raise stop.args[0] from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _initialize_worker() -> bool:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the pool already has a process on each core
    gc.set_threshold(100_000)  # a part's records all live until it ends, so collecting sooner frees nothing
    keep_freed_memory()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return True


def _exit_with_parent() -> None:
    """End this worker when the process that owns the pool ends, even if that was killed."""
    while (parent := multiprocessing.parent_process()) is None:  # the worker is still starting
        time.sleep(0.01)
    parent.join()
    os._exit(1)
