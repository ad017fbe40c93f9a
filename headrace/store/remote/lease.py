"""Locks in an object store, built from leases that expire.

They need no conditional write, only that a listing shows every file that was written before it. A lock is a
folder, and a process takes it as follows:

1. It writes a lease, which is a file with a random name, into the folder.
2. It lists the other leases, and deletes those that have expired.
3. If none is left, it holds the lock. Otherwise it deletes its lease, waits a random time and starts again.
4. While it holds the lock, a thread rewrites the lease. If that thread finds the lease gone, another process
   has taken over, and `check_leases` stops this one from writing.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from headrace.errors import BusyError, HeadraceError
from headrace.store.local import file_lock, is_locked
from headrace.store.remote.cache import cache_folder
from headrace.store.remote.url import Url

log = logging.getLogger(__name__)

LEASE_SECONDS = 180.0
"""A lease expires this long after its last renewal. That is longer than any outage that is waited out."""
RENEW_SECONDS = 5.0
"""The time between two renewals."""


@dataclass
class _ProcessLeases:
    """What this process knows about its leases. All threads share it, since a loss must stop every write."""

    lost: set[Url] = field(default_factory=set)
    """The leases that another process has deleted as expired, and whose `hold_lease` block still runs."""


_leases = _ProcessLeases()


class Lease:
    """One claim on the lock `folder`."""

    def __init__(self, folder: Url) -> None:
        self._folder = folder
        self.file = folder / uuid.uuid4().hex

    def write(self) -> None:
        """Create or renew the lease. The file's modification time says when that last happened."""
        self.file.write_bytes(b'{"format": 1}')

    def poll_competitors(self) -> dict[Url, float]:
        """Return the lock's other live leases, with when each was renewed, and delete the expired ones.

        Ages are measured against this lease's file, so that only the store's clock matters.
        """
        live = {}
        for other in set(self._folder.glob("*")) - {self.file}:
            with suppress(FileNotFoundError):
                renewed_at = other.modified_time()
                local_lock = _local_lock_path(other)
                is_expired = self.file.modified_time() - renewed_at > LEASE_SECONDS
                if is_expired or (local_lock.exists() and not is_locked(local_lock)):
                    other.unlink()
                    local_lock.unlink(missing_ok=True)
                else:
                    live[other] = renewed_at
        return live

    def renew_until(self, released: threading.Event) -> None:
        """Keep renewing the lease until `released` is set, or until the lease is found to be lost."""
        while not released.wait(RENEW_SECONDS):
            with suppress(HeadraceError):  # if the store stays unreachable, the work itself reports that
                if not self.file.exists():
                    _leases.lost.add(self.file)
                    return
                self.write()


def check_leases() -> None:
    """Raise `BusyError` if this process has lost a lease, after which it must write nothing more."""
    lost = list(_leases.lost)  # a copy, because the renewing threads add to the set
    if lost:
        raise BusyError(f"The lease on {lost[0].parent} ran out, and another process has taken it.")


@contextmanager
def hold_lease(folder: Url, *, exclusive: bool = True, if_busy: str | None = None) -> Iterator[Lease]:
    """Hold a lease in `folder`, and renew it in the background until the block ends.

    An exclusive lease waits until there is no other or, if `if_busy` is given, raises `BusyError` with that
    message. A lease that is not exclusive never waits, and only announces that this process is running.
    """
    lease = Lease(folder)
    local_lock = _local_lock_path(lease.file)
    released = threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=(released,), daemon=True)
    with file_lock(local_lock):
        if exclusive:
            _acquire(lease, if_busy)
        else:
            lease.write()
        renewer.start()
        try:
            yield lease
        finally:
            released.set()
            renewer.join()
            _leases.lost.discard(lease.file)
            with suppress(HeadraceError):  # a lease that cannot be deleted expires
                lease.file.unlink()
                local_lock.unlink()


def _local_lock_path(lease_file: Url) -> Path:
    """Return the local file that a lease's holder keeps locked.

    If the holder dies, processes on the same machine see that at once, and need not wait for the expiry.
    """
    return cache_folder() / "leases" / lease_file.name


def _acquire(lease: Lease, if_busy: str | None) -> None:
    """Write `lease` and withdraw it again, until it is the only live one.

    Another lease may belong to a dead holder, or to a process that is only trying too. So `if_busy` is
    raised only once another lease is seen to be renewed.
    """
    first_seen: dict[Url, float] = {}  # each competitor's renewal time when it was first listed
    start_time = time.monotonic()
    has_logged = False
    while True:
        lease.write()
        competitors = lease.poll_competitors()
        if not competitors:
            return
        lease.file.unlink()
        if if_busy:
            for other, renewed_at in competitors.items():
                first_seen.setdefault(other, renewed_at)
                if renewed_at - first_seen[other] >= RENEW_SECONDS:
                    raise BusyError(if_busy)
        if not has_logged and time.monotonic() - start_time > 3 * RENEW_SECONDS:
            has_logged = True
            log.info(
                "Waiting for the lease on %s, which ends %d s after its holder.",
                lease.file.parent,
                LEASE_SECONDS,
            )
        time.sleep(random.uniform(0.02, 0.2) * RENEW_SECONDS)
