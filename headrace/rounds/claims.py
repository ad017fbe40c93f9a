"""Decides which records to lease next, and when there are no more."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator

from headrace.plans.seeds import permutation
from headrace.plugin.queue import Lease, PendingRecord, Queue
from headrace.rounds.journal import Start

log = logging.getLogger(__name__)


class Claims:
    def __init__(self, queue: Queue, start: Start, seed: int, holding: Callable[[], bool]) -> None:
        """`holding` says whether this run has rounds that it has yet to acknowledge."""
        self._queue, self._settings, self._holder = queue, queue.settings, start.holder
        self._snapshot = None if start.snapshot is None else set(start.snapshot)
        self._seed, self._holding = seed, holding

    def leases(self, epochs: int) -> Iterator[Lease | None]:
        """None means that there is more to come, but nothing to take yet.

        The records' own counts say how far the epochs have got, so a restart needs no state for that.
        """
        for epoch in range(1, epochs + 1):
            yield from self._until_counts_reach(epoch * self._settings.max_trained_count)

    def _until_counts_reach(self, limit: int) -> Iterator[Lease | None]:
        settings, queue = self._settings, self._queue
        since, announced = time.monotonic(), False
        while True:
            # Both are read before the survey, so that what ends in between is not missed.
            samplers, idle = queue.samplers() if settings.follow else 0, not self._holding()
            sampling = samplers is None or samplers > 0
            waiting = [
                w
                for w in queue.list_pending(limit, self._holder)
                if self._snapshot is None or w.id in self._snapshot
            ]
            if not (waiting or sampling):
                return
            if samplers is None and not announced:
                log.info("No sampler has reported yet. Following until one has, and all have ended.")
                announced = True
            step = queue.global_step()
            rested = step - settings.retrained_interval
            ready = _ready(waiting, rested)
            if not (ready or sampling) and idle and not any(each.is_leased for each in waiting):
                # Nothing is left that would take a step, so the cool-down could never end by itself.
                rested = min(each.last_step or 0 for each in waiting)
                ready = _ready(waiting, rested)
            patient = sampling and time.monotonic() - since < settings.round_wait
            if not ready or (patient and len(ready) < settings.round_size):
                yield None
                continue
            ids = [ready[n] for n in permutation(len(ready), self._seed, "claim", limit, step).tolist()]
            for first in range(0, 1 if settings.follow else len(ids), settings.round_size):
                wanted = Lease(uuid.uuid4().hex, ids[first : first + settings.round_size])
                lease = queue.claim(wanted, self._holder, limit, rested)
                yield lease if lease.ids else None
            since = time.monotonic()


def _ready(waiting: list[PendingRecord], rested: int) -> list[str]:
    return [w.id for w in waiting if not w.is_leased and (w.last_step is None or w.last_step <= rested)]
