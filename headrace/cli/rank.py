"""The program of one rank. `headrace.training.launch` starts it, and reads what it prints."""

import json
import logging
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

from headrace import progress
from headrace.errors import HeadraceError
from headrace.flows.prepare import build_round
from headrace.steps.fit import RankConfig, run_rank
from headrace.training.launch import MARK, STORE_VARIABLE

# A rank may wait long for the leader, as while a queue is empty. One that dies is noticed at once.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


def main(job_file: str, assignment_file: str) -> int:
    import torch
    import torch.distributed as dist

    from headrace.parallel.ranks import Ranks

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        logging.getLogger("headrace").setLevel(logging.INFO)
        logging.getLogger().addHandler(_Reporter())
    try:
        if torch.cuda.is_available() and int(os.environ["LOCAL_RANK"]) < torch.cuda.device_count():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        file = os.environ.get(STORE_VARIABLE)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, f"file://{file}" if file else None, _COLLECTIVE_TIMEOUT, size, rank)
        given = Ranks.current().broadcast(json.loads(Path(assignment_file).read_bytes()))
        with progress.watch_progress(
            lambda label, share: _say("progress", label, share) if rank == 0 else None
        ):
            _say("result", run_rank(RankConfig(**given), job_file, build_round))
        dist.barrier()
    except HeadraceError as error:
        _say("fault", type(error).__name__, str(error))
        return 1
    except Exception:
        _say("fault", "HeadraceError", f"Rank {rank} failed:\n{traceback.format_exc()[-3000:]}")
        return 1
    return 0


class _Reporter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say("log", record.levelno, self.format(record))


def _say(*message: object) -> None:
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


if __name__ == "__main__":
    code = main(*sys.argv[1:])
    sys.stdout.flush()
    # After a fault the process group may never close, and gloo may abort in Python's shutdown.
    os._exit(code)
