"""Locks in an object store, which need only that a listing shows what was written before it.

Each contender writes a file of its own and then lists the others. It has the lock if none of them is alive.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from headrace.errors import BusyError, HeadraceError
from headrace.store.local import file_lock, is_locked
from headrace.store.remote.cache import cache_folder
from headrace.store.remote.url import Url

log = logging.getLogger(__name__)

SECONDS = 180.0
"""A lease that has not been renewed for this long has ended. It outlasts the outages that are waited out."""
RENEW_SECONDS = 5.0

_lost: set[Url] = set()


class Lease:
    def __init__(self, folder: Url) -> None:
        self._folder, self.file = folder, folder / uuid.uuid4().hex

    def write(self) -> None:
        self.file.write_bytes(b'{"format": 1}')

    def rivals(self) -> dict[Url, float]:
        """The other leases that are alive, and when each was renewed. Those that have ended are removed."""
        alive = {}
        for other in set(self._folder.glob("*")) - {self.file}:
            with suppress(FileNotFoundError):
                renewed, local = other.modified(), cache_folder() / "leases" / other.name
                # On this machine, it shows at once that a holder has died.
                if self.file.modified() - renewed > SECONDS or (local.exists() and not is_locked(local)):
                    other.unlink()
                    local.unlink(missing_ok=True)
                else:
                    alive[other] = renewed
        return alive

    def renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(HeadraceError):  # the work itself reports a store that stays away
                if not self.file.exists():
                    _lost.add(self.file)
                    return
                self.write()


def check_leases() -> None:
    """A process that has lost a lock must write nothing more."""
    for file in list(_lost):
        raise BusyError(f"The lease on {file.parent} ran out, and another process has taken it.")


@contextmanager
def hold_lease(folder: Url, *, exclusive: bool = True, if_busy: str | None = None) -> Iterator[Lease]:
    lease, ended = Lease(folder), threading.Event()
    local = cache_folder() / "leases" / lease.file.name
    renewing = threading.Thread(target=lease.renew_until, args=(ended,), daemon=True)
    with file_lock(local):
        _acquire(lease, if_busy) if exclusive else lease.write()
        renewing.start()
        try:
            yield lease
        finally:
            ended.set()
            renewing.join()
            _lost.discard(lease.file)
            with suppress(HeadraceError):  # then it runs out
                lease.file.unlink()
                local.unlink()


def _acquire(lease: Lease, if_busy: str | None) -> None:
    """A rival may be dead, or only another contender. It is at work once it is seen to renew."""
    first: dict[Url, float] = {}
    began, said = time.monotonic(), False
    while True:
        lease.write()
        if not (rivals := lease.rivals()):
            return
        lease.file.unlink()
        if if_busy and any(
            renewed - first.setdefault(r, renewed) >= RENEW_SECONDS for r, renewed in rivals.items()
        ):
            raise BusyError(if_busy)
        if not said and (said := time.monotonic() - began > 3 * RENEW_SECONDS):
            log.info(
                "Waiting for the lease on %s, which ends %d s after its holder.", lease.file.parent, SECONDS
            )
        time.sleep(random.uniform(0.02, 0.2) * RENEW_SECONDS)
