"""Runs I/O concurrently: on threads, ahead of the code that needs its results, or as a coroutine."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import BoundedSemaphore, Thread
from typing import Any, TypeVar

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


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine like `asyncio.run`, even if this thread has a running event loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)
