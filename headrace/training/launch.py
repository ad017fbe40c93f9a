"""Starts a job's ranks with `torchrun`, and relays their logs, progress, errors and result."""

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
from headrace.parallel.machine import available_cores
from headrace.parallel.watchdog import watched_command
from headrace.store.remote.lease import check_leases

log = logging.getLogger(__name__)

MESSAGE_PREFIX = "\x1eheadrace "
"""The prefix of a line in which a rank sends a JSON message to `launch` on its standard output."""
FILE_STORE_VARIABLE = "HEADRACE_RANKS_FILE"
"""The environment variable with the path of the `FileStore` through which the ranks of one node connect."""

_RANK_MODULE = "headrace.cli.rank"
_MAX_OUTPUT_LINES = 200
# Finds a fatal signal or an exception in torchrun's output. SIGTERM is only how it stops the remaining ranks.
_FAILURE_PATTERN = re.compile(r"Signal \d+ \((?!SIGTERM)\w+\) received by PID \d+|\w+Error: .*")


def launch(job: Job, rank_config: dict[str, Any] | None, node: int = 0) -> Any:
    """Run this node's ranks to the end, and return the result that they report.

    Node 0 passes the config of `cli.rank`, which rank 0 broadcasts, and the other nodes pass None. A rank's
    `HeadraceError` is raised again here with the same class and message. Any other failure also raises one.
    """
    rank_errors: list[HeadraceError] = []
    output_tail: deque[str] = deque(maxlen=_MAX_OUTPUT_LINES)
    result = None
    with _start_torchrun(job, rank_config, node) as process, progress.RemoteBars() as bars:
        assert process.stdout is not None
        for line in process.stdout:
            check_leases()
            if not line.startswith(MESSAGE_PREFIX):
                output_tail.append(line)
                continue
            match json.loads(line.removeprefix(MESSAGE_PREFIX)):
                case ["log", level, text]:
                    log.log(level, "%s", text)
                case ["progress", label, fraction]:
                    bars.show(label, fraction)
                case ["error", class_name, text]:
                    rank_errors.append(getattr(errors, class_name, HeadraceError)(text))
                case ["result", value]:
                    result = value
        exit_code = process.wait()
    if exit_code:
        raise _find_root_cause(rank_errors, "".join(output_tail))
    return result


def _find_root_cause(rank_errors: list[HeadraceError], output: str) -> HeadraceError:
    """Return the error that explains a failed launch.

    Once one rank has failed, the others fail because it is gone. So a rank that was killed, and could report
    nothing, comes first. Next is the earliest error that a rank reported, and last is torchrun's own output.
    """
    causes = _FAILURE_PATTERN.findall(output)
    if signals := [cause for cause in causes if cause.startswith("Signal")]:
        return HeadraceError(f"A rank has died, perhaps for lack of memory: {signals[0]}.")
    if rank_errors:
        return rank_errors[0]
    return HeadraceError(f"torchrun failed: {causes[0] if causes else output}")


@contextmanager
def _start_torchrun(
    job: Job, rank_config: dict[str, Any] | None, node: int
) -> Iterator[subprocess.Popen[str]]:
    """Start `torchrun`, with the output of all its ranks on `stdout`.

    The ranks inherit the standard input of torchrun, so the watchdogs of all of them watch the same pipe. It
    closes when the context is left or this process dies, which ends them.
    """
    execution = job.execution
    environment = {"OMP_NUM_THREADS": str(max(available_cores() // execution.devices, 1)), **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        if execution.nodes == 1:
            # Rendezvous through files and talk over loopback, so that no port is open to other machines.
            rendezvous_args = [
                "--rdzv-backend=c10d",
                "--rdzv-conf=store_type=file",
                f"--rdzv-endpoint={folder}/agents",
                "--local-addr=127.0.0.1",
            ]
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            environment |= {
                "GLOO_SOCKET_IFNAME": loopback,
                "NCCL_SOCKET_IFNAME": loopback,
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
                FILE_STORE_VARIABLE: f"{folder}/ranks",
            }
        else:
            host, _, port = str(execution.leader).rpartition(":")
            rendezvous_args = [f"--node-rank={node}", f"--master-addr={host}", f"--master-port={port}"]
        config_file = Path(folder, "rank_config.json")
        config_file.write_text(json.dumps(rank_config))
        command = [
            *watched_command("torch.distributed.run", grace_seconds=None),
            *rendezvous_args,
            f"--log-dir={folder}",
            f"--nnodes={execution.nodes}",
            f"--nproc-per-node={execution.devices}",
            "--no-python",
            *watched_command(_RANK_MODULE, grace_seconds=0),
            str(job.file),
            str(config_file),
        ]
        with subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            yield process
