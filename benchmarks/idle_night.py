"""A run with nothing new, through a Prefect server that is already running, beside an empty flow.

    python -m benchmarks.idle_night DATA

Each side is a whole process. The job has been trained once, for a step, on GSM8K.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.comparing import Figures, Line, apart, medians, serve
from benchmarks.driving import headrace as command
from benchmarks.inputs import MODEL, gsm8k

TURNS, MAX_EXTRA_SECONDS = 5, 5


def one(side: str, job: str) -> Figures:
    if side == "empty":
        from prefect import flow

        flow(lambda: None, name="empty")()
    else:
        from headrace.cli.main import main

        if main(["run", job]):
            raise SystemExit("The run has failed.")
    return {"has_torch": "torch" in sys.modules}


def compare(data: str) -> list[Line]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PREFECT_HOME"] = folder
        from headrace.orchestration.server import private_server

        job, records = Path(folder, "job.yaml"), gsm8k(Path(data))
        Path(folder, "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        train = {"steps": 1, "rows_per_step": 1, "precision": "auto"}
        keys = {"kind": "chat", "model": MODEL, "sources": ["data.jsonl"], "seq_len": 512, "holdout": 0.002}
        job.write_text(json.dumps(keys | {"train": train}))
        command("run", job, "--direct")
        with private_server(Path(folder), with_services=True) as url:
            os.environ["PREFECT_API_URL"] = url
            runs = [apart("benchmarks.idle_night", side, job) for side in ("empty", "headrace") * TURNS]
            del os.environ["PREFECT_API_URL"]
    theirs, ours = medians(runs[::2])["whole"], medians(runs[1::2])["whole"]
    has_torch = any(run["has_torch"] for run in runs)
    result = f"{ours - theirs:.1f} s more, {'with' if has_torch else 'without'} torch"
    met = ours - theirs <= MAX_EXTRA_SECONDS and not has_torch
    target = f"{MAX_EXTRA_SECONDS} s more, without torch"
    return [
        Line("A run with nothing new", f"An empty flow: {theirs:.1f} s", f"{ours:.1f} s", result, target, met)
    ]


if __name__ == "__main__":
    serve(one, compare)
