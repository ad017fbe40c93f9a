"""Prepares 50 and 500 million tokens of distinct chats, with deduplication on, and opens the loader on them.

    python -m benchmarks.scale DATA

It needs 10 GB in the temporary folder. Memory is anonymous resident memory, so mapped shards do not count.
"""

import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.comparing import RUNS, medians
from benchmarks.inputs import MODEL, distinct_lines, gsm8k
from headrace.flows.prepare import prepare_job
from headrace.job.file import load_job
from headrace.parallel.machine import available_cores
from headrace.parallel.pool import Pool
from headrace.store import Store
from headrace.workspace import Workspace

SMALL, LARGE = 226_000, 2_240_000
# The machine's speed drifts by more than the target's margin, so short runs stand around each long one.
RECORDS = (SMALL, SMALL, SMALL, LARGE) * RUNS + (SMALL, SMALL, SMALL)


def watch(peaks: dict[int, int]) -> None:
    while True:
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_info()
                peaks[process.pid] = max(peaks.get(process.pid, 0), memory.rss - memory.shared)
        time.sleep(0.1)


def measure(job: Path, folder: str) -> dict[str, float]:
    store, peaks = Store.create(folder), {}
    with closing(Pool(available_cores())) as pool:
        prepare_job(Workspace(load_job(job, ["sources.0=warm"]), store, pool))
        threading.Thread(target=watch, args=(peaks,), daemon=True).start()
        start = time.perf_counter()
        report = prepare_job(Workspace(load_job(job), store, pool))
        figures = {"tokens": report["tokens"], "seconds": time.perf_counter() - start}
    figures["flow MB"] = peaks.pop(psutil.Process().pid) / 1e6
    figures["worker MB"] = max(peaks.values()) / 1e6

    import headrace.plugins.language.collate  # noqa: F401
    from headrace import load

    for name, step in (("first batch", 0), ("resume", report["tokens"] // (8 * 2048) * 5 // 2)):
        start = time.perf_counter()
        loader = load(report["manifest"])
        loader.load_state_dict(loader.state_dict() | {"step": step})
        assert next(iter(loader))["step"] == step
        figures[name] = time.perf_counter() - start
    return figures


def rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 2) for name, value in figures.items()}


def write_jobs(data: Path, folder: Path) -> None:
    records = gsm8k(data)
    (folder / "warm").write_text("".join(f"{e}{' ' * (2 << 20)}\n" for e in distinct_lines(records, 8)))
    for count in set(RECORDS):
        with (folder / f"{count}.jsonl").open("w") as file:
            file.writelines(distinct_lines(records, count))
        job = {"kind": "chat", "model": MODEL, "sources": [f"{count}.jsonl"]}
        (folder / f"{count}.yaml").write_text(json.dumps(job))


if __name__ == "__main__":
    results: dict[int, list[dict[str, float]]] = {SMALL: [], LARGE: []}
    with tempfile.TemporaryDirectory() as inputs:
        write_jobs(Path(sys.argv[1]), Path(inputs))
        for count in RECORDS:
            os.sync()  # no run pays for the writes of another
            with tempfile.TemporaryDirectory() as store, ProcessPoolExecutor(1, get_context("spawn")) as own:
                results[count].append(own.submit(measure, Path(inputs, f"{count}.yaml"), store).result())
            print(rounded(results[count][-1]), flush=True)
    small, large = medians(results[SMALL]), medians(results[LARGE])
    growth = {name: large[name] / small[name] for name in ("seconds", "flow MB", "worker MB")}
    print("Medians:", rounded(small), rounded(large), sep="\n")
    print("Growth:", rounded(growth))
    met = growth["seconds"] <= 11 and max(growth["flow MB"], growth["worker MB"]) <= 1.5
    met &= large["worker MB"] < 1000 and max(large["first batch"], large["resume"]) < 2
    sys.exit(0 if met else "A target was missed.")
