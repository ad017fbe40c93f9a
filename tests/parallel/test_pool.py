import multiprocessing
import os
import signal
import time
from contextlib import closing

import psutil
import pytest

from headrace.parallel.pool import Pool


def die_or_forgive(folder, dies):
    """As a step does that takes any exception for the fault of a record."""
    if dies:
        while not (folder / "started").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        (folder / "started").touch()
        time.sleep(60)
    except Exception as error:
        (folder / "stored").write_text(repr(error))


def test_a_worker_that_is_stopped_cannot_store_that_as_a_result(tmp_path):
    with closing(Pool(2)) as pool, pytest.raises(RuntimeError, match="died unexpectedly"):
        list(pool.map(die_or_forgive, [(tmp_path, True), (tmp_path, False)]))
    assert not (tmp_path / "stored").exists()


def die_holding_a_lock():
    comms = multiprocessing.current_process().worker_comms
    comms._exception_thrown._cond.acquire()
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_is_killed_inside_one_of_mpires_locks_does_not_hang_the_pool():
    with closing(Pool(2)) as pool:
        with pytest.raises(RuntimeError, match="died unexpectedly"):
            list(pool.map(die_holding_a_lock, [()]))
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
