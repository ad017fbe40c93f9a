"""Leases and prepares rounds ahead of training, and keeps their leases alive."""

import logging
import queue as queues
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context

from headrace.errors import HeadraceError
from headrace.plugin.queue import Lease, Queue
from headrace.rounds.journal import Journal, Round
from headrace.rounds.prepare import RoundPreparer

log = logging.getLogger(__name__)

_PAUSES = (0.05, 2.0)


class RoundPrefetcher:
    def __init__(self, queue: Queue, journal: Journal, conversion: RoundPreparer) -> None:
        self._queue, self._journal, self._conversion = queue, journal, conversion
        self.held: dict[str, Lease] = {}
        """By token, from the claim to the acknowledgement."""
        self._ready: queues.SimpleQueue[Round | BaseException | None] = queues.SimpleQueue()
        self._places = threading.Semaphore(1 + queue.settings.rounds_ahead)
        self._starved, self._changed, self._stopped = (threading.Event() for _ in range(3))
        self._threads: list[threading.Thread] = []

    def rounds(
        self, replays: list[Round], leases: Iterator[Lease | None], number: int
    ) -> Iterator[Round | None]:
        """Yields None while there is nothing to take. New rounds count from `number`."""
        self._spawn(self._renew)
        self._spawn(lambda: self._produce(replays, leases, number))
        while True:
            try:
                item = self._ready.get(timeout=_PAUSES[0])
            except queues.Empty:
                if self._starved.is_set():
                    yield None
                continue
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            yield item
            self._places.release()

    def forget(self, token: str) -> None:
        self.held.pop(token, None)
        self._changed.set()

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()
        self._places.release()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _spawn(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._ready.put(error)

        self._threads.append(threading.Thread(target=copy_context().run, args=(guarded,), daemon=True))
        self._threads[-1].start()

    def _produce(self, replays: list[Round], leases: Iterator[Lease | None], number: int) -> None:
        while self._places.acquire() and not self._stopped.is_set():
            if replays:
                self._ready.put(replays.pop(0))
                continue
            lease = self._next(leases)
            if lease is None:
                break
            self.held[lease.token] = lease
            entry = self._conversion.round(number, lease)
            self._journal.write(entry)
            self._queue.fail(entry.token, entry.failed)
            self._ready.put(entry)
            number += 1
        self._ready.put(None)

    def _next(self, leases: Iterator[Lease | None]) -> Lease | None:
        pause = _PAUSES[0]
        for lease in leases:
            if lease or self._stopped.is_set():
                self._starved.clear()
                return lease
            self._starved.set()
            if self._changed.wait(pause):
                self._changed.clear()
            pause = min(2 * pause, _PAUSES[1])
        return None

    def _renew(self) -> None:
        """Whether a lease still holds is asked before its training and before its checkpoint."""
        while not self._stopped.wait(self._queue.settings.lease_seconds / 4):
            try:
                for lease in list(self.held.values()):
                    self._queue.renew(lease)
            except HeadraceError as error:
                if not self._stopped.is_set():
                    log.warning("The leases were not renewed: %s", error)
