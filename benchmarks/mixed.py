"""Trains SmolLM2-135M-Instruct on a weighted mix of a download, an Alpaca file and plain text.

python -m benchmarks.mixed DATA
"""

import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.driving import headrace, serving
from headrace import load

WEIGHTS = (5, 3, 2)


def measure(data: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder, serving(data / "chat/gsm8k") as url:
        sources = [
            {"path": f"{url}/train.jsonl.gz", "fields": {"prompt": "question", "completion": "answer"}},
            {"path": str(data / "chat/llamafactory-demos/alpaca_en_demo.json")},
            {"path": str(data / "text/wikipedia-demo"), "kind": "text", "split_by": "line"},
        ]
        job = {
            "kind": "chat",
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "seq_len": 512,
            "holdout": 0.005,
            "sources": [source | {"weight": weight} for source, weight in zip(sources, WEIGHTS, strict=True)],
            "train": {"steps": 20, "rows_per_step": 4, "lr": 5e-5},
        }
        Path(folder, "job.yaml").write_text(json.dumps(job))
        report = headrace("run", Path(folder, "job.yaml"))
        tokens = np.zeros(len(sources))
        for batch in islice(load(report["manifest"], rows_per_step=4), 1000):
            np.add.at(tokens, batch["source"], list(map(sum, batch["lengths"])))
    before, after = (report["metrics"][when]["loss"] for when in ("before", "after"))
    shares = tokens / tokens.sum()
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after.")
    print("Shares of tokens over 1,000 steps:", ", ".join(f"{share:.2%}" for share in shares))
    return after < before and np.allclose(shares, np.array(WEIGHTS) / sum(WEIGHTS), rtol=0, atol=0.01)


if __name__ == "__main__":
    sys.exit(0 if measure(Path(sys.argv[1]).absolute()) else "A target was missed.")
