"""Runs I/O on threads, ahead of the code that needs its results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import BoundedSemaphore, Thread
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def prefetch_map(function: Callable[[S], T], items: Iterable[S], threads: int) -> Iterator[T]:
    """Yield `function(item)` for each item in order, computing up to `threads` results ahead."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def run_in_background(calls: Sequence[Callable[[], T]], max_concurrent: int) -> list[Future[T]]:
    """Start each call on a thread that has the caller's context, and return their futures.

    The threads are daemons, unlike an executor's, so an error or Ctrl-C need not wait for a long download.
    """
    slots = BoundedSemaphore(max_concurrent)

    def run(call: Callable[[], T], future: Future[T]) -> None:
        try:
            with slots:
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    futures = [Future[T]() for _ in calls]
    for call, future in zip(calls, futures, strict=True):
        Thread(target=copy_context().run, args=(run, call, future), daemon=True).start()
    return futures
