"""Trains SmolVLM-256M-Instruct on six chats about three photographs, and asks it about one of them.

python -m benchmarks.vision DATA
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.driving import headrace

JOB = {
    "kind": "chat",
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor_kwargs": {"do_image_splitting": False},
    "seq_len": 512,
    "holdout": 0.4,
    "train": {
        "steps": 6,
        "rows_per_step": 1,
        "lr": 1e-3,
        "lora": {"rank": 8, "modules": ["o_proj", "down_proj"]},
    },
}

if __name__ == "__main__":
    source = Path(sys.argv[1]).absolute() / "chat/llamafactory-mllm-demo"
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.yaml")
        job.write_text(json.dumps(JOB | {"sources": [str(source)]}))
        report = headrace("run", job)
        reply = headrace(
            "generate", job, "Who are they?", "--image", source / "mllm_demo_data/1.jpg", "--max-tokens", 20
        )
    before, after = (report["metrics"][when]["loss"] for when in ("before", "after"))
    print(
        f"{report['records']}. Held-out loss: {before:.4f} before, {after:.4f} after. Reply: {reply['text']}"
    )
    sys.exit(0 if after < before else "The loss did not fall.")
