"""The held-out loss of QLoRA and of bf16 beside that of LoRA in fp32, on SmolLM2-135M-Instruct and GSM8K.

    python -m benchmarks.precision DATA

The first two are killed halfway, and resumed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.driving import headrace, logged
from benchmarks.inputs import MODEL, gsm8k

STEPS, TOLERANCE = 30, 0.02
MODES = {
    "LoRA in fp32": {},
    "LoRA in bf16": {"precision": "bf16"},
    "QLoRA": {"quantize": "nf4", "precision": "auto"},
}


def kill_halfway(job: Path) -> None:
    command = [sys.executable, "-m", "headrace", "run", job, "--direct", "--workers", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        has_got_there = any(line.startswith(f"step {STEPS // 2 + 1}/") for line in process.stderr)
        process.kill()
    if not has_got_there:
        raise SystemExit("The run has failed.")


def compare(data: str, folder: Path) -> bool:
    records = gsm8k(Path(data))
    for name, chosen in {"train": records[:500], "test": records[600:650]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chosen))
    sources, losses = ["train.jsonl", {"path": "test.jsonl", "role": "eval"}], []
    for name, keys in MODES.items():
        train = {"steps": STEPS, "rows_per_step": 1, "checkpoint_every": 5, "lora": {}, **keys}
        job = {
            "kind": "chat",
            "model": MODEL,
            "seq_len": 512,
            "holdout": 0,
            "sources": sources,
            "train": train,
        }
        (file := folder / f"job-{len(losses)}.yaml").write_text(json.dumps(job))
        if keys:
            kill_halfway(file)
        report = headrace("run", file, "--direct", "--workers", 1)
        assert [line["step"] for line in logged(report) if "loss" in line] == list(range(1, STEPS + 1))
        before, after = (report["metrics"][when]["loss"] for when in ("before", "after"))
        losses.append(after)
        print(f"| {name} | {before:.4f} | {after:.4f} | {after / losses[0] - 1:+.1%} |", flush=True)
    return max(losses) <= (1 + TOLERANCE) * losses[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if compare(sys.argv[1], Path(temporary)) else "A target was missed.")
