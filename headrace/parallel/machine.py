"""The cores and the memory that this process may use, within the limits of its container."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def available_cores() -> int:
    """Return the number of cores that this process may run on, or its CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = _read_limits("", "cpu.max") + _read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    # Rounded down, since threads that outrun the quota are all stopped until its period ends.
    return min([cores, *(max(math.floor(quota / period), 1) for quota, period in limits)])


def total_memory() -> int:
    """Return the bytes of the machine's memory, or this process's limit if that is less."""
    limits = _read_limits("", "memory.max") + _read_limits("memory", "memory.limit_in_bytes")
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(size for (size,) in limits)])


def _read_limits(controller: str, *names: str) -> list[list[int]]:
    """Return the numbers in these files, for each cgroup that limits this process, from its own upwards.

    Version 1 has a hierarchy for each `controller`, and version 2 has one without a name.
    """
    paths = [Path("/")]
    with suppress(OSError):
        for _, controllers, own in (line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()):
            if controller in controllers.split(","):
                paths = [Path(own), *Path(own).parents]
    limits = []
    for path in paths:
        folder = _CGROUP_ROOT / controller / path.relative_to("/")
        with suppress(OSError, ValueError):  # without a limit, the file is missing or says "max"
            limits.append([int(word) for name in names for word in (folder / name).read_text().split()])
    return [numbers for numbers in limits if min(numbers) > 0]  # version 1 says -1
