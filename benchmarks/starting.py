"""Whole commands, start-up included, on a store that has the tokenizer. Medians of five runs.

python -m benchmarks.starting DATA
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.inputs import MODEL, distinct_lines, gsm8k

# The arguments, the exit code, and the limit in seconds.
COMMANDS = [
    ("--help", 0, 1),
    ("run job.yaml --set sed=1", 2, 1),
    ("inspect job.yaml --set seq_len={turn}", 0, 3),  # another length each time, so that its part is built
    ("prepare job.yaml --direct", 0, 5),
]


def seconds(arguments: str, code: int, folder: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "headrace", *arguments.split()], cwd=folder, capture_output=True
    )
    if done.returncode != code:
        raise SystemExit(done.stderr.decode())
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.jsonl").write_text("".join(distinct_lines(gsm8k(Path(sys.argv[1])), 68_000)))
        Path(folder, "job.yaml").write_text(
            json.dumps({"kind": "chat", "model": MODEL, "sources": ["data.jsonl"]})
        )
        seconds("prepare job.yaml --direct", 0, folder)
        met = True
        for arguments, code, limit in COMMANDS:
            median = statistics.median(
                seconds(arguments.format(turn=1000 + n), code, folder) for n in range(5)
            )
            print(f"{arguments}: {median:.2f} s, limit {limit}")
            met &= median < limit
    sys.exit(0 if met else "A target was missed.")
