"""Chat preparation beside TRL's `SFTTrainer`, with packing and assistant-only loss.

    python -m benchmarks.prepare DATA

DATA is a folder laid out as docs/performance.md says. Each side runs in its own process. It first prepares
a few records, which is its start-up, and then the whole file from a cold cache, which is its time.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Figures = dict[str, Any]


def gsm8k(data: Path) -> list[dict[str, Any]]:
    with gzip.open(data / "chat/gsm8k/train.jsonl.gz") as lines:
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, lines)]
    return [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs
    ]


def retail_agent(data: Path) -> list[dict[str, Any]]:
    """With arguments as objects and tools as text, the form in which TRL renders them rightly."""
    records = list(
        map(json.loads, (data / "chat/foundry-retail-agent/sft_test.jsonl").read_text().splitlines())
    )
    for record in records:
        record["tools"] = json.dumps(record["tools"])
        for call in (call for message in record["messages"] for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return [{"messages": record["messages"], "tools": record["tools"]} for record in records]


WORKLOADS = {"GSM8K": (gsm8k, 2048), "Retail agent": (retail_agent, 16384)}


def template(name: str) -> Path:
    spec = find_spec("trl")
    assert spec is not None
    return Path(str(spec.origin)).parent / "chat_templates" / f"{name}.jinja"


def headrace_side(folder: Path, seq_len: int, workers: int) -> Callable[[Path], Figures]:
    from headrace import steps
    from headrace.flows import order
    from headrace.jobfile import load_job
    from headrace.pool import Pool
    from headrace.store import Store
    from headrace.workspace import Workspace

    pool, store = Pool(workers), Store.create(folder / "store")
    job = {
        "kind": "chat",
        "model": str(folder / "tokenizer"),
        "seq_len": seq_len,
        "holdout": 0,
        "dedup": "none",
    }

    def prepare(path: Path) -> Figures:
        keys = job | {"chat_template": str(template("qwen2_5")), "sources": [str(path)]}
        (folder / "job.yaml").write_text(json.dumps(keys))
        start = time.perf_counter()
        report = order.prepare(steps, Workspace(load_job(folder / "job.yaml"), store, pool))
        middle = time.perf_counter()
        again = order.prepare(steps, Workspace(load_job(folder / "job.yaml"), store, pool))
        rerun = {"rerun_seconds": time.perf_counter() - middle, "rerun_built": again["parts"]["built"]}
        return {"seconds": middle - start, "tokens": report["tokens"], "fill": report["fill"], **rerun}

    return prepare


def trl_side(folder: Path, seq_len: int, workers: int) -> Callable[[Path], Figures]:
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenizer.chat_template = template("qwen2_5_training").read_text()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)

    def prepare(path: Path) -> Figures:
        model = transformers.LlamaForCausalLM(config)
        options = trl.SFTConfig(
            str(folder / "out"),
            packing=True,
            assistant_only_loss=True,
            max_length=seq_len,
            dataset_num_proc=workers if workers > 1 else None,
            use_cpu=True,
            bf16=False,
        )
        files = str(path / "0.jsonl" if path.is_dir() else path)
        start = time.perf_counter()
        rows = datasets.Dataset.from_json(files, cache_dir=str(folder / "cache"))
        packed = trl.SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer).train_dataset
        seconds = time.perf_counter() - start
        tokens = sum(map(sum, packed["seq_lengths"]))
        return {"seconds": seconds, "tokens": tokens, "fill": tokens / (len(packed) * seq_len)}

    return prepare


def one_run(side: str, inputs: Path, seq_len: int, workers: int) -> Figures:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer").symlink_to(inputs / "tokenizer")
        prepare = {"headrace": headrace_side, "trl": trl_side}[side](Path(folder), seq_len, workers)
        prepare(inputs / "warm")
        start_up = time.perf_counter() - start
        return prepare(inputs / "data.jsonl") | {"start_up": start_up}


def median_of(runs: int, *arguments: object) -> Figures:
    command = [sys.executable, "-m", "benchmarks.prepare", "--one", *map(str, arguments)]
    results = []
    for _ in range(runs):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        results.append(json.loads(done.stdout.splitlines()[-1]))
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def write_inputs(records: list[dict[str, Any]], inputs: Path) -> None:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(MODEL).save_pretrained(inputs / "tokenizer")
    lines = [json.dumps(record) + "\n" for record in records]
    (inputs / "data.jsonl").write_text("".join(lines))
    (inputs / "warm").mkdir()
    for number in range(4):  # blank lines make each file a part, so that every worker gets one
        (inputs / "warm" / f"{number}.jsonl").write_text("".join(lines[number:12:4]) + " " * (1 << 20) + "\n")


def compare(data: Path, runs: int) -> bool:
    from headrace.pool import available_cores

    print("| Data | Tokens | Tool | Processes | Seconds | Start-up | Fill | Speed |\n" + "|---" * 8 + "|")
    met = True
    for name, (read, seq_len) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as inputs:
            write_inputs(read(data), Path(inputs))
            best = {}
            for side in ("trl", "headrace"):
                tried = [(median_of(runs, side, inputs, seq_len, n), n) for n in {1, available_cores()}]
                best[side] = min(tried, key=lambda pair: pair[0]["seconds"])
        ours, theirs = best["headrace"][0], best["trl"][0]
        for label, (each, workers) in zip(("TRL", "Headrace"), best.values(), strict=True):
            print(
                f"| {name} | {each['tokens']:,.0f} | {label} | {workers} | {each['seconds']:.2f} | "
                f"{each['start_up']:.1f} | {each['fill']:.2%} | {theirs['seconds'] / each['seconds']:.1f}x |"
            )
        print(
            f"{name} again: {ours['rerun_built']} parts built in {ours['rerun_seconds']:.2f} s",
            file=sys.stderr,
        )
        met &= ours["tokens"] == theirs["tokens"] and theirs["seconds"] >= 5 * ours["seconds"]
        met &= not ours["rerun_built"] and (name != "GSM8K" or ours["fill"] >= 0.99)
    return met


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(one_run(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("data", type=Path)
        parser.add_argument("--runs", type=int, default=3)
        given = parser.parse_args()
        sys.exit(0 if compare(given.data, given.runs) else "A target was missed, or the token counts differ.")
