"""Prepares 50 and 500 million tokens of distinct chats, with deduplication on, and opens the loader on them.

    python -m benchmarks.scale DATA

It needs 10 GB in the temporary folder. Memory is anonymous resident memory, so mapped shards do not count.
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.comparing import medians
from benchmarks.inputs import MODEL, distinct_lines, gsm8k
from headrace import steps
from headrace.flows import order
from headrace.jobfile import load_job
from headrace.pool import Pool, available_cores
from headrace.store import Store
from headrace.workspace import Workspace

SMALL, LARGE = 226_000, 2_240_000
RECORDS = (SMALL, SMALL, LARGE, SMALL)  # the short run is the noisier, so it stands on both sides


def watch(peaks: dict[int, int]) -> None:
    while True:
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_info()
                peaks[process.pid] = max(peaks.get(process.pid, 0), memory.rss - memory.shared)
        time.sleep(0.1)


def measure(folder: Path) -> dict[str, float]:
    store, peaks = Store.create(folder / "store"), {}
    with closing(Pool(available_cores())) as pool:
        order.prepare(steps, Workspace(load_job(folder / "job.yaml", ["sources.0=warm"]), store, pool))
        threading.Thread(target=watch, args=(peaks,), daemon=True).start()
        start = time.perf_counter()
        report = order.prepare(steps, Workspace(load_job(folder / "job.yaml"), store, pool))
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


if __name__ == "__main__":
    results = []
    for count in RECORDS:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "warm").write_text(
                "".join(f"{e}{' ' * (2 << 20)}\n" for e in distinct_lines(gsm8k(Path(sys.argv[1])), 8))
            )
            with Path(scratch, "data.jsonl").open("w") as file:
                file.writelines(distinct_lines(gsm8k(Path(sys.argv[1])), count))
            Path(scratch, "job.yaml").write_text(
                json.dumps({"kind": "chat", "model": MODEL, "sources": ["data.jsonl"]})
            )
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results.append(process.submit(measure, Path(scratch)).result())
        print({name: round(value, 2) for name, value in results[-1].items()}, flush=True)
    large = results.pop(RECORDS.index(LARGE))
    small = medians(results)
    growth = {name: large[name] / small[name] for name in ("seconds", "flow MB", "worker MB")}
    print("Growth:", {name: round(value, 2) for name, value in growth.items()})
    met = growth["seconds"] <= 11 and max(growth["flow MB"], growth["worker MB"]) <= 1.5
    met &= large["worker MB"] < 1000 and max(large["first batch"], large["resume"]) < 2
    sys.exit(0 if met else "A target was missed.")
