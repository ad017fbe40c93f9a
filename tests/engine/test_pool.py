import os
import signal
import time
from contextlib import closing

import pytest

from headrace.pool import Pool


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
