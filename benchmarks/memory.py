"""`headrace plan` beside the measured peak of a whole run on the CPU, and a 3B model under QLoRA.

    python -m benchmarks.memory [SIZE...]

Each run scores, takes two steps of one full row, saves and scores again. The peak is that of the anonymous
resident memory. It needs 22 GiB of memory, and 25 GB in the temporary folder.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.driving import headrace
from benchmarks.random_models import save_model, write_full_rows

GIB, TOLERANCE, MAX_3B_GIB = 2**30, 0.15, 6
QLORA = {"lora": {}, "quantize": "nf4", "precision": "auto"}
MODES = {"Full": {}, "LoRA": {"lora": {}}, "QLoRA": QLORA}
# The length of a row, and the modes.
SIZES = {"135M": (1024, MODES), "0.5B": (512, MODES), "1.1B": (256, MODES), "3B": (256, {"QLoRA": QLORA})}


def measure_peak(job: Path) -> int:
    command = [sys.executable, "-m", "headrace", "run", job, "--direct", "--workers", "1"]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit("The run has failed.")
    shutil.rmtree(job.with_name(".headrace"))
    return peak


def compare(size: str, folder: Path) -> bool:
    seq_len, modes = SIZES[size]
    with ProcessPoolExecutor(1) as pool:  # which gives its memory back
        pool.submit(save_model, folder / "model", size).result()
    write_full_rows(folder / "train.jsonl", 2, seq_len)
    write_full_rows(folder / "test.jsonl", 1, seq_len, "test")
    sources, met = ["train.jsonl", {"path": "test.jsonl", "role": "eval"}], True
    for mode, keys in modes.items():
        train = {"steps": 2, "rows_per_step": 1, "device": "cpu", **keys}
        job = {"kind": "text", "model": "model", "seq_len": seq_len, "sources": sources, "holdout": 0}
        (file := folder / "job.yaml").write_text(json.dumps(job | {"train": train}))
        planned, measured = headrace("plan", file)["peak_bytes"], measure_peak(file)
        error = planned / measured - 1
        print(f"| {size} | {mode} | {planned / GIB:.2f} | {measured / GIB:.2f} | {error:+.0%} |", flush=True)
        met &= measured < MAX_3B_GIB * GIB if size == "3B" else abs(error) <= TOLERANCE
    return met


if __name__ == "__main__":
    print("| Model | Mode | Planned, GiB | Measured, GiB | Error |\n|---|---|---|---|---|")
    results = []
    for name in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as temporary:
            results.append(compare(name, Path(temporary)))
    sys.exit(0 if all(results) else "A target was missed.")
