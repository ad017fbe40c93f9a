"""The program of one rank. `headrace.training.launch` starts it with `torchrun`.

A rank reports to the launcher on standard output, in lines that are `MESSAGE_PREFIX` and a JSON list.
"""

import json
import logging
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

from headrace import progress
from headrace.errors import HeadraceError
from headrace.evaluation.ranks import ScoringConfig, run_scoring_rank
from headrace.flows.prepare import build_round
from headrace.steps.fit import RankConfig, run_rank
from headrace.training.launch import FILE_STORE_VARIABLE, MESSAGE_PREFIX

# A rank may wait long for rank 0, as while a queue is empty. A rank that dies is still noticed at once.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


def main(job_file: str, config_file: str) -> int:
    """Join the process group, do the work, and return the exit code. Errors are sent to the launcher.

    `config_file` has a `RankConfig` under `train`, or a `ScoringConfig` under `score`. Only node 0
    knows it, so rank 0 broadcasts it.
    """
    import torch
    import torch.distributed as dist

    from headrace.parallel.ranks import Ranks

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        logging.getLogger("headrace").setLevel(logging.INFO)
        logging.getLogger().addHandler(_LauncherHandler())

    def send_progress(label: str, fraction: float) -> None:
        if rank == 0:
            _send_to_launcher("progress", label, fraction)

    try:
        if torch.cuda.is_available() and int(os.environ["LOCAL_RANK"]) < torch.cuda.device_count():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        rendezvous_file = os.environ.get(FILE_STORE_VARIABLE)
        init_method = f"file://{rendezvous_file}" if rendezvous_file else None
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, init_method, _COLLECTIVE_TIMEOUT, world_size, rank)
        config = Ranks.current().broadcast(json.loads(Path(config_file).read_bytes()))
        with progress.watch_progress(send_progress):
            result: object
            if "score" in config:
                result = run_scoring_rank(ScoringConfig(**config["score"]), job_file)
            else:
                result = run_rank(RankConfig(**config["train"]), job_file, build_round)
        if os.environ["LOCAL_RANK"] == "0":
            _send_to_launcher("result", result)
        dist.barrier()
    except HeadraceError as error:
        _send_to_launcher("error", type(error).__name__, str(error))
        return 1
    except Exception:
        _send_to_launcher("error", "HeadraceError", f"Rank {rank} failed:\n{traceback.format_exc()[-3000:]}")
        return 1
    return 0


class _LauncherHandler(logging.Handler):
    """Sends log records to the launcher, which logs them in its own process."""

    def emit(self, record: logging.LogRecord) -> None:
        _send_to_launcher("log", record.levelno, self.format(record))


def _send_to_launcher(*message: object) -> None:
    """Write a message on a line of its own, in one call, since all ranks share standard output."""
    os.write(1, f"\n{MESSAGE_PREFIX}{json.dumps(message)}\n".encode())


if __name__ == "__main__":
    exit_code = main(*sys.argv[1:])
    sys.stdout.flush()
    # After an error the process group may never close, and gloo may abort in Python's shutdown.
    os._exit(exit_code)
