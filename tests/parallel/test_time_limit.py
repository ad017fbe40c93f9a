import signal
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

from headrace.errors import TimeLimitError
from headrace.parallel.time_limit import limit_time
from tests.training.runs import during_step, job_for, uninterrupted, weights


def test_a_wait_is_interrupted_and_no_handler_of_errors_takes_that_for_its_own():
    before = signal.getsignal(signal.SIGUSR2)
    limits = limit_time(timedelta(seconds=0.1)), limit_time(timedelta(days=1))
    with pytest.raises(TimeLimitError, match=r"0:00:00\.1"), limits[0], limits[1], suppress(Exception):
        threading.Event().wait()
    assert signal.getsignal(signal.SIGUSR2) == before


def test_a_run_that_reaches_its_limit_fails_and_the_next_continues(fresh, monkeypatch):
    job = job_for(fresh)
    with monkeypatch.context() as patch:
        during_step(patch, 3, lambda: signal.raise_signal(signal.SIGUSR2))
        stopped = job.cli("run", "--set", "time_limit=2h")
    assert (stopped.code, "has reached its `time_limit` of 2:00:00" in stopped.err) == (1, True)
    assert "Continuing after step 2" in job.cli("run").err
    assert weights(job.report("run")) == weights(uninterrupted(job))
