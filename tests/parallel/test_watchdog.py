import os
import signal
import subprocess

import pytest

from headrace.parallel.watchdog import watched_command

CHILD = """
import signal, subprocess, sys, time
if sys.argv[1] == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if sys.argv[1] == "parent":
    subprocess.Popen(["sleep", "1000"])
print(__name__, flush=True)
time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("manner", "options", "ended_by"),
    [
        ("plain", {"grace_seconds": None}, signal.SIGTERM),
        ("stubborn", {"grace_seconds": 0.1}, signal.SIGKILL),
        ("parent", {"grace_seconds": None, "to_group": True}, signal.SIGTERM),
    ],
)
def test_a_child_ends_when_its_input_closes(tmp_path, manner, options, ended_by):
    (tmp_path / "child.py").write_text(CHILD)
    child = subprocess.Popen(
        [*watched_command("child", **options), manner],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        start_new_session=True,
    )
    assert child.stdout.readline() == b"__main__\n"
    assert child.poll() is None
    child.communicate()  # it returns only once a grandchild, which shares the output pipe, has ended too
    assert child.returncode == -ended_by
