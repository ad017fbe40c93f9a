"""The demo's training while another process keeps one of two cores busy, beside one thread alone.

python -m benchmarks.contention DATA
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from time import perf_counter

from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.driving import EXAMPLES

STEPS, TARGET = 2, 0.8


def one(side: str, store: str) -> Figures:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if side == "alone":
        os.environ["OMP_NUM_THREADS"] = "1"
    from headrace.flows.prepare import prepare_data
    from headrace.training.builder import RunBuilder
    from headrace.training.optimizer import Optimizer
    from headrace.training.step import Stepper
    from headrace.workspace import open_workspace

    with open_workspace(EXAMPLES / "demo/job.yaml", store, workers=1) as workspace, ExitStack() as stack:
        builder = RunBuilder(
            workspace, prepare_data(workspace).manifest, workspace.base_model, workspace.job.training
        )
        setup, learner, batches = (
            builder.setup,
            builder.learner,
            list(islice(builder.loader("train"), STEPS + 1)),
        )
        stepper = Stepper(setup, learner, Optimizer(learner.module, setup.training, None), 0, Path(store))
        stepper.take_step(batches[0], 0)  # it probes the model
        if side == "shared":
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        start = perf_counter()
        tokens = sum(stepper.take_step(batch, batch["step"])["tokens"] for batch in batches[1:])
        return {"rate": tokens / (perf_counter() - start)}


def compare(data: str) -> list[Line]:
    with tempfile.TemporaryDirectory() as store:
        runs = [apart("benchmarks.contention", side, store) for side in ("alone", "shared") * RUNS]
    alone, shared = medians(runs[::2])["rate"], medians(runs[1::2])["rate"]
    work, peer = "Train the demo beside a busy process", f"One thread alone: {alone:.0f} tokens/s"
    return [
        Line(
            work,
            peer,
            f"{shared:.0f} tokens/s",
            f"{shared / alone:.0%}",
            f"{TARGET:.0%}",
            shared / alone >= TARGET,
        )
    ]


if __name__ == "__main__":
    serve(one, compare)
