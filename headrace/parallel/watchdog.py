"""Runs a module as a child process that ends when its parent does, even if the parent is killed.

The parent holds the write end of a pipe on the child's standard input. The kernel closes it however the
parent ends, and the parent can close it to ask the child to stop.
"""

import json
import os
import runpy
import signal
import sys
import threading
import time


def watched_command(module: str, *, grace_seconds: float | None, to_group: bool = False) -> list[str]:
    """Return the command for `python -m module` under the watchdog. Append the module's arguments.

    Once its standard input closes, the process gets SIGTERM. If it is still running after `grace_seconds`,
    and that is not None, it gets SIGKILL. With `to_group`, each signal goes to its whole process group, so
    start it in a new session.
    """
    return [sys.executable, "-P", "-m", __name__, json.dumps([grace_seconds, to_group]), module]


def _stop_at_end_of_input(grace_seconds: float | None, to_group: bool) -> None:
    target = 0 if to_group else os.getpid()  # to `kill`, 0 means the caller's process group
    os.read(0, 1)
    os.kill(target, signal.SIGTERM)
    if grace_seconds is not None:
        time.sleep(grace_seconds)
        os.kill(target, signal.SIGKILL)


if __name__ == "__main__":
    _, options, *sys.argv = sys.argv
    threading.Thread(target=_stop_at_end_of_input, args=json.loads(options), daemon=True).start()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
