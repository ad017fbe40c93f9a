import os
import threading

import pytest
import torch

from headrace.models.precision import pick_device
from headrace.parallel import machine, spinning

LIMITS = {
    "0::/pod/job": {
        "pod/cpu.max": "350000 100000",
        "pod/job/cpu.max": "max 100000",
        "pod/job/memory.max": "4096",
    },
    "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1": {
        "cpu/cpu.cfs_quota_us": "300000",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "4096",
    },
}


@pytest.mark.parametrize("own", LIMITS, ids=["v2", "v1"])
def test_cores_memory_and_threads_follow_the_limits_of_a_container(own, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.available_cores() == 64
    for name, text in {"own": own, **LIMITS[own]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.available_cores(), machine.total_memory()) == (3, 4096)
    counts = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr("headrace.models.precision.stop_spinning_when_contended", lambda: None)
    pick_device("cpu")
    assert counts == [64, 3]


def test_an_idle_team_is_held_only_while_the_cores_are_contended(monkeypatch):
    polls, teams, held = iter([False, True, False, True, *[False] * 11]), [], []

    def is_contended():
        held.append(any(thread.is_alive() for thread in teams))
        return next(polls)

    monkeypatch.setattr(spinning, "_is_contended", is_contended)
    with pytest.raises(StopIteration):
        spinning._watch(lambda *_: teams.append(threading.current_thread()))
    assert held == [False] * 2 + [True] * 12 + [False] * 2
