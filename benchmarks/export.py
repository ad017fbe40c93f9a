"""A scheduled night that trains SmolLM2 on Banking77 and exports GGUF, scored again in llama-server.

    python -m benchmarks.export DATA [--folder FOLDER]

It also breaks the conversion in two ways, and exports an embedder as ONNX.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random
from unittest.mock import patch

import gguf
import httpx
import numpy as np
import yaml
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from benchmarks.driving import headrace
from benchmarks.restart import until
from headrace.flows.export import export_job
from headrace.orchestration.server import free_port
from headrace.plugins.exporters.gguf import writer
from headrace.workspace import open_workspace

EXAMPLES_PER_INTENT = {"train": 12, "test": 10}


def write_job(data: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in EXAMPLES_PER_INTENT.items():
        with (data / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            rows, taken = list(csv.reader(file))[1:], Counter[str]()
        Random(0).shuffle(rows)
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            chosen = [row for row in rows if taken.update(row[1:]) or taken[row[1]] <= count]
            csv.writer(file).writerows([("question", "answer"), *chosen])
    job = {
        "name": "banking",
        "kind": "chat",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sources": ["train.csv", {"path": "test.csv", "role": "eval"}],
        "fields": {"prompt": "question", "completion": "answer"},
        "seq_len": 512,
        "train": {"epochs": 3, "rows_per_step": 2, "lr": 3e-4, "max_new_tokens": 24},
        "scorers": ["exact_match"],
        "gate": {"metric": "exact_match"},
        "export": [{"use": "gguf", "quantize": each, "name": each} for each in ("q8_0", "q4_k_m")],
        "schedule": f"{datetime.now(UTC) + timedelta(minutes=2):%M %H} * * *",
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def run_on_schedule(job: Path) -> dict:
    """Serve the job until its one scheduled run has ended, and return that run's result."""
    command = [sys.executable, "-m", "headrace", "serve", job, "--json", "--port", str(free_port())]
    environment = os.environ | {"PREFECT_HOME": str(job.parent / "prefect")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            url = f"{json.loads(server.stdout.readline())['ui']}/api/flow_runs/filter"
            ended = {
                "state": {"type": {"any_": ["COMPLETED", "FAILED"]}},
                "deployment_id": {"is_null_": False},
            }
            (run,) = until(lambda: httpx.post(url, json={"flow_runs": ended}).json())
        finally:
            server.terminate()
    print(f"After {run['total_run_time'] / 60:.1f} minutes, {run['state_name']}: {run['state']['message']}")
    return json.loads((job.parent / ".headrace/jobs/banking/report.json").read_text())


def score_in_llama_server(job: Path, file: str) -> float:
    port = free_port()
    command = ["llama-server", "--model", file, "--port", str(port), "--offline", "--ctx-size", "2048"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            until(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success)
            flags = "--model", f"http://127.0.0.1:{port}/v1", "--no-cache", "--direct"
            return headrace("evaluate", job, *flags)["metrics"]["exact_match"]
        finally:
            server.kill()


def catches_faults(job: Path) -> bool:
    add_template = gguf.GGUFWriter.add_chat_template
    faults = {
        "Permuted weights": patch.object(writer, "interleave_halves", lambda weight, _: weight),
        "A wrong template": patch.object(
            gguf.GGUFWriter,
            "add_chat_template",
            lambda self, text: add_template(self, text.replace("SmolLM", "Bob")),
        ),
    }
    errors = {}
    for name, fault in faults.items():
        with fault, open_workspace(job, overrides=["export=[{use: gguf, name: broken}]"]) as workspace:
            errors[name] = export_job(workspace)[0]["error"]
    print(*(f"{name}: {error}" for name, error in errors.items()), sep="\n")
    return all(errors.values())


def measure_onnx(data: Path, folder: Path) -> float:
    """Return the largest difference of MiniLM's vectors after training, on texts new to the check."""
    import onnxruntime  # after `headrace`, which turns its telemetry off

    keys = {
        "kind": "retrieval",
        "model": "sentence-transformers/all-MiniLM-L6-v2",
        "holdout": 0.1,
        "gate": False,
    }
    source = {"path": "train.csv", "fields": {"query": "question", "pos": "answer"}}
    job = keys | {"sources": [source], "train": {"steps": 30, "rows_per_step": 16}, "export": ["onnx"]}
    (folder / "search.yaml").write_text(yaml.safe_dump(job))
    report = headrace("run", folder / "search.yaml", "--direct")
    file = Path(report["exports"][0]["path"])
    with (data / "test.csv").open(newline="", encoding="utf-8") as table:
        texts = [row[0] for row in csv.reader(table)][1::4]
    texts += [" ".join(texts[start : start + 40]) for start in range(0, 400, 40)]  # past the length limit
    tokenizer, session = (
        Tokenizer.from_file(str(file.with_name("tokenizer.json"))),
        onnxruntime.InferenceSession(file),
    )
    vectors = []
    for start in range(0, len(texts), 32):
        batch = tokenizer.encode_batch(texts[start : start + 32])
        inputs = {
            "input_ids": [each.ids for each in batch],
            "attention_mask": [e.attention_mask for e in batch],
        }
        vectors.append(session.run(None, inputs)[0])
    difference = float(
        np.abs(np.concatenate(vectors) - SentenceTransformer(report["model"]).encode(texts)).max()
    )
    print(f"ONNX: on {len(texts)} texts, the largest difference is {difference:.1e}.")
    return difference


def measure(data: Path, folder: Path) -> bool:
    job = write_job(data, folder)
    result = run_on_schedule(job)
    gated, scores = result["metrics"]["after"]["exact_match"], {}
    print(f"Gated: {gated:.2%}, {Path(result['model'], 'model.safetensors').stat().st_size / 1e6:.0f} MB")
    for export in result["exports"]:
        score = scores[export["name"]] = score_in_llama_server(job, export["path"])
        size = Path(export["path"]).stat().st_size / 1e6
        print(
            f"{export['name']}: {score:.2%}, agreement {export['agreement']:.3f}, {size:.0f} MB", flush=True
        )
    return all([abs(scores["q8_0"] - gated) <= 0.01, catches_faults(job), measure_onnx(data, folder) <= 1e-4])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, help="a new folder, which keeps the job and the model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = measure(args.data.absolute() / "chat/banking77", (args.folder or Path(scratch)).absolute())
    sys.exit(0 if met else "A target was missed.")
