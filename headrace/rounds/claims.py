"""Decides which of a queue's records to lease next, and when there are no more."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator

from headrace.plans.seeds import permutation
from headrace.plugin.queue import Lease, PendingRecord, Queue
from headrace.runs.journal import RunStart

log = logging.getLogger(__name__)


class LeaseScheduler:
    """Leases a queue's records in a seeded random order, up to `round_size` at a time.

    A record is eligible if nobody has leased it and its cool-down is over: `retrained_interval` steps have
    passed since it was last trained. `has_open_rounds` says whether this run holds leases that it has yet to
    acknowledge.
    """

    def __init__(self, queue: Queue, start: RunStart, seed: int, has_open_rounds: Callable[[], bool]) -> None:
        self._queue = queue
        self._settings = queue.settings
        self._holder = start.holder
        self._snapshot = None if start.snapshot is None else set(start.snapshot)
        self._seed = seed
        self._has_open_rounds = has_open_rounds

    def iter_leases(self, epochs: int) -> Iterator[Lease | None]:
        """Yield a lease for each round, or None if more records will come but none can be leased yet.

        It never sleeps, so the caller should pause after a None. The queue counts how often each record was
        trained, and those counts show how far the epochs have got. So a restart needs no state from here.
        """
        for epoch in range(1, epochs + 1):
            yield from self._iter_epoch(epoch * self._settings.max_trained_count)

    def _iter_epoch(self, max_count: int) -> Iterator[Lease | None]:
        """Yield leases until every record has been trained `max_count` times, and no sampler is running."""
        settings, queue = self._settings, self._queue
        wait_start = time.monotonic()
        has_logged_wait = False
        while True:
            # Both are read before the records are listed. Otherwise a sampler or a round could end in
            # between, and its last changes would be missed.
            num_samplers = queue.samplers() if settings.follow else 0
            is_idle = not self._has_open_rounds()
            is_sampling = num_samplers is None or num_samplers > 0
            pending = [
                record
                for record in queue.list_pending(max_count, self._holder)
                if self._snapshot is None or record.id in self._snapshot
            ]
            if not (pending or is_sampling):
                return
            if num_samplers is None and not has_logged_wait:
                log.info("No sampler has reported yet. Following until one has, and all have ended.")
                has_logged_wait = True

            global_step = queue.global_step()
            max_last_step = global_step - settings.retrained_interval
            eligible = _filter_eligible(pending, max_last_step)
            if not (eligible or is_sampling) and is_idle and not any(record.is_leased for record in pending):
                # Nothing is left that would advance the step, so the cool-down could never end by itself.
                max_last_step = min(record.last_step or 0 for record in pending)
                eligible = _filter_eligible(pending, max_last_step)
            can_wait = is_sampling and time.monotonic() - wait_start < settings.round_wait
            if not eligible or (can_wait and len(eligible) < settings.round_size):
                yield None
                continue

            order = permutation(len(eligible), self._seed, "claim", max_count, global_step)
            ids = [eligible[index] for index in order.tolist()]
            if settings.follow:  # samplers keep adding records, so list them again for each round
                ids = ids[: settings.round_size]
            for start in range(0, len(ids), settings.round_size):
                request = Lease(uuid.uuid4().hex, ids[start : start + settings.round_size])
                lease = queue.claim(request, self._holder, max_count, max_last_step)
                yield lease if lease.ids else None
            wait_start = time.monotonic()


def _filter_eligible(pending: list[PendingRecord], max_last_step: int) -> list[str]:
    """Return the ids of the records that are not leased, and were not trained after `max_last_step`."""
    return [
        record.id
        for record in pending
        if not record.is_leased and (record.last_step is None or record.last_step <= max_last_step)
    ]
