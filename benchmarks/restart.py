"""Restarts the Prefect server under a running deployment, and reports the states that the run goes through.

    python -m benchmarks.restart [SECONDS_DOWN]

The server has Prefect's defaults. The run lasts beyond the first renewal of a concurrency lease, which is
after 225 seconds.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import yaml

from headrace.orchestration.server import free_port
from tests import tiny
from tests.support import jsonl, sums

RUN_SECONDS = 330
SLOW = """
import pathlib, time
from headrace.plugin import Filter
here = pathlib.Path(__file__).parent

class Slow(Filter):
    def filter(self, record):
        (here / "begun").touch()
        while not (here / "go").exists():
            time.sleep(1)
        return record
"""


def until(condition):
    while True:
        try:
            if found := condition():
                return found
        except httpx.TransportError:
            pass
        time.sleep(1)


def main(seconds_down):
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        api = f"http://127.0.0.1:{port}/api"
        os.environ |= {"PREFECT_HOME": str(folder / "home"), "PREFECT_API_URL": api}

        def start(*arguments):
            command = [sys.executable, "-m", "prefect", *arguments]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def start_server():
            server = start("server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui")
            until(lambda: httpx.get(f"{api}/health").is_success)
            return server

        def read(path):
            return httpx.post(f"{api}/{path}/filter", json={"sort": "EXPECTED_START_TIME_ASC"}).json()

        tiny.save_model(folder / "model", tokenizer=tiny.small_tokenizer())
        (folder / "slow.py").write_text(SLOW)
        (folder / "data.jsonl").write_text(jsonl(sums(30)))
        job = {"kind": "chat", "model": "model", "sources": ["data.jsonl"], "filters": ["slow:Slow"]}
        (folder / "job.yaml").write_text(yaml.safe_dump(job | {"train": {"steps": 2}}))
        server = start_server()
        deploy = ["deploy", folder / "job.yaml", "--workers", "1", "--gpu-pool", "cpu"]
        subprocess.run([sys.executable, "-m", "headrace", *deploy], check=True, stdout=subprocess.DEVNULL)
        start("worker", "start", "--pool", "cpu")
        start("deployment", "run", "headrace-pipeline/job").wait()
        until((folder / "begun").exists)
        began = time.monotonic()
        time.sleep(10)
        server.terminate()
        server.wait()
        time.sleep(seconds_down)
        start_server()
        time.sleep(max(began + RUN_SECONDS - time.monotonic(), 0))
        (folder / "go").touch()
        deadline = time.monotonic() + 120
        until(
            lambda: (
                time.monotonic() > deadline
                or all(
                    run["state_type"] not in ("SCHEDULED", "PENDING", "RUNNING") for run in read("flow_runs")
                )
            )
        )
        for run in read("flow_runs"):
            states = httpx.get(f"{api}/flow_run_states/", params={"flow_run_id": run["id"]}).json()
            print(
                f"{run['name']}: {' -> '.join(state['name'] for state in states)}: {run['state']['message']}"
            )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 0)
