"""Starts a job's ranks with `torchrun`, and takes in what they report."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace import errors, progress
from headrace.errors import HeadraceError
from headrace.job import Job
from headrace.parallel.pool import available_cores
from headrace.parallel.watchdog import watched_command
from headrace.store.remote.lease import check_leases

log = logging.getLogger(__name__)

MARK = "\x1eheadrace "
_PROGRAM = "headrace.cli.rank"
STORE_VARIABLE = "HEADRACE_RANKS_FILE"

_CAUSE = re.compile(r"Signal \d+ \((?!SIGTERM)\w+\) received by PID \d+|\w+Error: .*")


def launch(job: Job, assignment: dict[str, Any] | None, node: int = 0) -> Any:
    """Returns rank 0's result. The first node has the assignment, and its rank 0 passes that on."""
    faults: list[HeadraceError] = []
    printed: deque[str] = deque(maxlen=200)
    result = None
    with _torchrun(job, assignment, node) as process, progress.RemoteBars() as bars:
        for line in process.stdout or ():
            check_leases()
            if not line.startswith(MARK):
                printed.append(line)
                continue
            match json.loads(line.removeprefix(MARK)):
                case ["log", level, text]:
                    log.log(level, "%s", text)
                case ["progress", label, share]:
                    bars.show(label, share)
                case ["fault", name, text]:
                    faults.append(getattr(errors, name, HeadraceError)(text))
                case ["result", result]:
                    pass
        if not process.wait():
            return result
    # Once one rank has failed, the others fail for the lack of it.
    causes = _CAUSE.findall("".join(printed))
    if killed := next((cause for cause in causes if cause.startswith("Signal")), None):
        raise HeadraceError(f"A rank has died, perhaps for lack of memory: {killed}.")
    raise faults[0] if faults else HeadraceError(f"torchrun failed: {(causes or [''.join(printed)])[0]}")


@contextmanager
def _torchrun(job: Job, assignment: dict[str, Any] | None, node: int) -> Iterator[subprocess.Popen[str]]:
    execution = job.execution
    environment = {"OMP_NUM_THREADS": str(max(available_cores() // execution.devices, 1)), **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        if execution.nodes == 1:  # they meet in files, so no port is open to other machines
            meeting = [
                "--rdzv-backend=c10d",
                "--rdzv-conf=store_type=file",
                f"--rdzv-endpoint={folder}/agents",
            ]
            meeting += ["--local-addr=127.0.0.1"]
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
            environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", STORE_VARIABLE: f"{folder}/ranks"}
        else:
            host, _, port = str(execution.leader).rpartition(":")
            meeting = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
        Path(folder, "assignment.json").write_text(json.dumps(assignment))
        # The ranks inherit the standard input of torchrun, so all of them watch the same pipe.
        command = [
            *watched_command("torch.distributed.run", grace_seconds=None),
            *meeting,
            f"--log-dir={folder}",
        ]
        command += [f"--nnodes={execution.nodes}", f"--nproc-per-node={execution.devices}", "--no-python"]
        command += [*watched_command(_PROGRAM, grace_seconds=0), str(job.file), f"{folder}/assignment.json"]
        pipes: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        with subprocess.Popen(command, env=environment, text=True, errors="replace", **pipes) as process:
            yield process
