"""Keeps torch's threads from busy-waiting while other processes need the same cores.

Between two operators, a thread of GNU OpenMP spins for some milliseconds. On a free machine that is faster
than sleeping. On a busy one it keeps a core from the very thread that it waits for. The runtime reads
`GOMP_SPINCOUNT` only once, but it hardly spins while it has more threads than there are cores. So idle
threads are added for as long as the cores are contended. The threads that compute stay the same, and with
them the results.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

_POLL_SECONDS = 0.2
_CONTENDED_SHARE = 0.15
"""The seconds that this process's threads wait for a core in a second, above which they stop spinning."""
_CALM_POLLS = 10


@cache
def stop_spinning_when_contended() -> None:
    """Watch this process from now on. Do nothing with one thread, or without Linux and GNU OpenMP."""
    start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start_team and torch.get_num_threads() > 1 and Path("/proc/self/schedstat").exists():
        threading.Thread(target=_watch, args=(start_team,), name="headrace-spinning", daemon=True).start()


def _watch(start_team: Any) -> None:
    def hold_idle_team() -> None:
        """The team's threads last as long as this one."""
        start_team(ctypes.CDLL(None).sched_yield, None, (os.cpu_count() or 1) + 1, 0)
        calm_polls = 0
        while calm_polls < _CALM_POLLS:
            calm_polls = 0 if _is_contended() else calm_polls + 1

    while True:
        if _is_contended():
            holder = threading.Thread(target=hold_idle_team, name="headrace-idle-team", daemon=True)
            holder.start()
            holder.join()


def _is_contended() -> bool:
    before = _count_waiting_seconds()
    time.sleep(_POLL_SECONDS)
    return _count_waiting_seconds() - before > _CONTENDED_SHARE * _POLL_SECONDS


def _count_waiting_seconds() -> float:
    """Return how long this process's threads have been ready to run, but without a core."""
    nanoseconds = 0
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # it has just ended
            nanoseconds += int(Path("/proc/self/task", thread, "schedstat").read_bytes().split()[1])
    return nanoseconds / 1e9
