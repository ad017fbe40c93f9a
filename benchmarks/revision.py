"""Preparation beside an earlier revision's, with a job's defaults.

    python -m benchmarks.revision DATA REVISION [WORK...]

The two take turns, each in a process of its own and from a cold cache, as in `benchmarks.prepare`. The
ratio is the median over the pairs of turns, since the speed of a machine drifts less within a pair.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from operator import truediv
from pathlib import Path
from statistics import median

from benchmarks.inputs import distinct_lines, drone, gsm8k, prose, tau_bench, template
from benchmarks.prepare import write_inputs

RUNS = 11
MAX_RATIO = 1.1
ROOT = Path(__file__).parent.parent


def table(data: Path) -> Iterator[str]:
    """GSM8K as a prompt and an answer under other names, beside keys that go unread."""
    for number, record in enumerate(islice(cycle(gsm8k(data)), 68_000)):
        question, answer = (f"{number}. {message['content']}" for message in record["messages"])
        yield json.dumps({"id": number, "question": question, "answer": answer, "meta": {"by": "a"}}) + "\n"


def list_workloads(data: Path) -> dict[str, tuple[Iterator[str], dict[str, object]]]:
    chat = {"kind": "chat", "chat_template": str(template("qwen2_5"))}
    return {
        "short chats": (distinct_lines(gsm8k(data), 68_000), chat),
        "agent chats": (distinct_lines(tau_bench(data), 3_400), chat | {"seq_len": 16384}),
        "calls with schemas": (distinct_lines(drone(data), 8_000), chat | {"seq_len": 4096}),
        "mapped keys": (table(data), chat | {"fields": {"prompt": "question", "completion": "answer"}}),
        "plain text": (distinct_lines(prose(data), 34_000), {"kind": "text"}),
    }


def one(inputs: Path) -> float:
    """Return the seconds for the data, with whichever Headrace this process imports."""
    from headrace.flows.prepare import prepare_job
    from headrace.workspace import Workspace, load_job, open_workspace

    with tempfile.TemporaryDirectory() as store, open_workspace(inputs / "warm.yaml", store) as warm:
        prepare_job(warm)
        start = time.perf_counter()
        prepare_job(Workspace(load_job(inputs / "job.yaml"), warm.store, warm.pool))
        return time.perf_counter() - start


def compare(data: str, revision: str, *chosen: str) -> bool:
    ratios = []
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", revision], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "--exclude=benchmarks", "-C", earlier], input=archive.stdout, check=True)
        Path(earlier, "benchmarks").symlink_to(ROOT / "benchmarks")
        for name, (lines, keys) in list_workloads(Path(data).absolute()).items():
            if chosen and not any(word in name for word in chosen):
                continue
            with tempfile.TemporaryDirectory() as inputs:
                write_inputs(list(lines), Path(inputs))
                for file, source in (("warm", "warm"), ("job", "data.jsonl")):
                    job = keys | {
                        "model": "tokenizer",
                        "sources": [source],
                        "holdout": 0.02 * (file == "job"),
                    }
                    Path(inputs, f"{file}.yaml").write_text(json.dumps(job))
                seconds = [_run(folder, inputs) for folder in (earlier, str(ROOT)) * RUNS]
            before, after = median(seconds[::2]), median(seconds[1::2])
            ratios.append(median(map(truediv, seconds[1::2], seconds[::2])))
            print(f"| {name} | {before:.2f} s | {after:.2f} s | {ratios[-1]:.2f}x |", flush=True)
    return max(ratios) <= MAX_RATIO


def _run(checkout: str, inputs: str) -> float:
    command = [sys.executable, "-m", "benchmarks.revision", "--one", inputs]
    environment = os.environ | {"PYTHONPATH": checkout}
    return float(
        subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(one(Path(sys.argv[2])))
    elif not compare(*sys.argv[1:]):
        sys.exit("A target was missed.")
