import multiprocessing
import os
import signal
import time
from contextlib import closing
from operator import attrgetter

import psutil
import pytest

from headrace.parallel.pool import Pool
from headrace.parallel.ray import RayCluster
from headrace.store import Store


def fail_or_forgive(folder, fails):
    """As a step does that takes any exception for the fault of a record."""
    if fails:
        while not (folder / "started").exists():
            time.sleep(0.01)
        raise LookupError("the step's own error")
    try:
        (folder / "started").touch()
        time.sleep(60)
    except Exception as error:
        (folder / "stored").write_text(repr(error))


def test_a_worker_that_is_stopped_cannot_store_that_as_a_result(tmp_path):
    with closing(Pool(2)) as pool, pytest.raises(LookupError, match="the step's own error"):
        list(pool.map(fail_or_forgive, [(tmp_path, True), (tmp_path, False)]))
    assert not (tmp_path / "stored").exists()


def die_holding(lock):
    attrgetter(lock)(multiprocessing.current_process().worker_comms).acquire()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("lock", ["_exception_thrown._cond", "_results_queue._wlock"])
def test_a_worker_that_is_killed_inside_one_of_mpires_locks_does_not_hang_the_pool(lock):
    with closing(Pool(2)) as pool:
        with pytest.raises(RuntimeError, match="died unexpectedly"):
            list(pool.map(die_holding, [(lock,)]))
        assert list(pool.map(abs, [(-1,), (2,)])) == [1, 2]


def test_closing_ends_the_workers_through_mpires_private_attributes():
    pool = Pool(2)
    pids = set(pool.map(os.getpid, [()] * 4))
    workers = list(pool._pool._workers)
    assert pids <= {worker.pid for worker in workers}
    assert len(pool._pool._worker_comms._task_queues) == 2
    processes = [psutil.Process(worker.pid) for worker in workers]
    pool.close()
    assert psutil.wait_procs(processes, timeout=60)[1] == []


def test_a_cluster_without_a_limit_on_workers_splits_all_items(tmp_path):
    cluster = RayCluster("auto", None, Store(tmp_path))  # it connects only to map
    assert [item for chunk in cluster.split(range(1000)) for item in chunk] == list(range(1000))
