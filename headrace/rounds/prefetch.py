"""Leases and prepares rounds ahead of training, and keeps their leases alive."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from queue import Empty, SimpleQueue

from headrace.errors import HeadraceError
from headrace.plugin.queue import Lease, Queue
from headrace.rounds.prepare import RoundPreparer
from headrace.runs.journal import Journal, Round

log = logging.getLogger(__name__)

_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 2.0


class RoundPrefetcher:
    """Runs two threads beside training: a producer that prepares rounds, and one that renews leases.

    The producer stays at most `rounds_ahead` rounds ahead of the one in training. The threads start when
    `iter_rounds` is first advanced, and it raises any exception of theirs. End them with `stop` and `join`.
    """

    def __init__(self, queue: Queue, journal: Journal, preparer: RoundPreparer) -> None:
        self._queue = queue
        self._journal = journal
        self._preparer = preparer
        self.leases: dict[str, Lease] = {}
        """The leases to keep alive, by token. Each is here from its claim until `forget_lease`."""
        self._results: SimpleQueue[Round | BaseException | None] = SimpleQueue()
        """What the threads hand to `iter_rounds`. None marks the end."""
        self._free_slots = threading.Semaphore(1 + queue.settings.rounds_ahead)
        self._starved = threading.Event()
        """Set while the producer finds nothing to lease."""
        self._wake_producer = threading.Event()
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    def iter_rounds(
        self, replays: list[Round], new_leases: Iterator[Lease | None], first_number: int
    ) -> Iterator[Round | None]:
        """Yield the `replays`, and then a round for each new lease, numbered from `first_number`.

        While there is nothing to lease it yields None at short intervals, so that the caller can commit.
        """
        self._start_thread(self._renew_leases)
        self._start_thread(lambda: self._produce(replays, new_leases, first_number))
        while True:
            try:
                result = self._results.get(timeout=_MIN_POLL_SECONDS)
            except Empty:
                if self._starved.is_set():
                    yield None
                continue
            if isinstance(result, BaseException):
                raise result
            if result is None:
                return
            yield result
            self._free_slots.release()

    def forget_lease(self, token: str) -> None:
        """Stop renewing a lease that has ended, and wake the producer, which may lease its records again."""
        self.leases.pop(token, None)
        self._wake_producer.set()

    def stop(self) -> None:
        """Ask the threads to end, without waiting for them."""
        self._stopped.set()
        self._wake_producer.set()
        self._free_slots.release()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _start_thread(self, target: Callable[[], None]) -> None:
        """Run `target` in a thread with the caller's context, and pass any exception to `iter_rounds`."""

        def run() -> None:
            try:
                target()
            except BaseException as error:
                self._results.put(error)

        thread = threading.Thread(target=copy_context().run, args=(run,), daemon=True)
        self._threads.append(thread)
        thread.start()

    def _produce(self, replays: list[Round], new_leases: Iterator[Lease | None], number: int) -> None:
        """Hand over one round for each free slot. A new round is written to the journal first."""
        while True:
            self._free_slots.acquire()
            if self._stopped.is_set():
                break
            if replays:
                self._results.put(replays.pop(0))
                continue
            lease = self._wait_for_lease(new_leases)
            if lease is None:
                break
            self.leases[lease.token] = lease
            entry = self._preparer.prepare(number, lease)
            self._journal.write(entry)
            self._queue.fail(entry.token, entry.failed)
            self._results.put(entry)
            number += 1
        self._results.put(None)

    def _wait_for_lease(self, new_leases: Iterator[Lease | None]) -> Lease | None:
        """Poll with exponential backoff for the next lease. Return None at the end, or after `stop`."""
        delay = _MIN_POLL_SECONDS
        for lease in new_leases:
            if lease or self._stopped.is_set():
                self._starved.clear()
                return lease
            self._starved.set()
            is_woken = self._wake_producer.wait(delay)
            if is_woken:
                self._wake_producer.clear()
            delay = min(2 * delay, _MAX_POLL_SECONDS)
        return None

    def _renew_leases(self) -> None:
        """Renew all leases four times in each `lease_seconds`, until `stop`.

        A lost lease is ignored here. `LeaderFeed` checks each before its training and before its checkpoint.
        """
        while not self._stopped.wait(self._queue.settings.lease_seconds / 4):
            try:
                for lease in list(self.leases.values()):
                    self._queue.renew(lease)
            except HeadraceError as error:
                if not self._stopped.is_set():
                    log.warning("The leases were not renewed: %s", error)
