"""Preparation beside TRL's `SFTTrainer`, with packing and assistant-only loss, and beside the floor.

    python -m benchmarks.prepare DATA [WORK...]

Each side first prepares a few records, which is its start-up, and then the whole file from a cold cache.
"""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from datetime import date
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from benchmarks.comparing import RUNS, Figures, Line, apart, digest_of, medians, serve
from benchmarks.inputs import MODEL, distinct_lines, gsm8k, prose, tau_bench, template

# The records, how many of them make 15 million tokens, seq_len, and the target.
WORKLOADS = {
    "short chats (GSM8K)": (gsm8k, 68_000, 2048, 18),
    "agent chats (tau-bench)": (tau_bench, 3_400, 16384, 28),
    "plain text": (prose, 34_000, 2048, 32),
}
Side = Callable[[Path], Callable[[], Figures]]
"""Prepares a file. What it returns describes the result, outside the time."""


def headrace_side(folder: Path, chats: bool, seq_len: int, workers: int) -> Side:
    from headrace.flows.prepare import prepare_job
    from headrace.job.file import load_job
    from headrace.manifest import read_manifest
    from headrace.parallel.pool import Pool
    from headrace.shards.groups import GroupReader
    from headrace.store import Store
    from headrace.workspace import Workspace

    pool, store = Pool(workers), Store.create(folder / "store")
    job = {"kind": "text", "model": str(folder / "tokenizer"), "seq_len": seq_len, "holdout": 0}
    job |= {"dedup": "none"} | ({"kind": "chat", "chat_template": str(template("qwen2_5"))} if chats else {})

    def described(report: Figures) -> Figures:
        groups = (GroupReader(store, each) for each in read_manifest(report["manifest"])[1].groups("train"))
        samples = (
            s.tokens("input_ids", n) for each in groups for s, rows in each.iter_shards() for n in rows
        )
        return {"tokens": report["tokens"], "fill": report["fill"], "digest": digest_of(samples)}

    def prepare(path: Path) -> Callable[[], Figures]:
        (folder / "job.yaml").write_text(json.dumps(job | {"sources": [str(path)]}))
        return partial(described, prepare_job(Workspace(load_job(folder / "job.yaml"), store, pool)))

    return prepare


def trl_side(folder: Path, chats: bool, seq_len: int, workers: int) -> Side:
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenizer.chat_template = template("qwen2_5_training").read_text()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = trl.SFTConfig(
        str(folder / "out"),
        packing=True,
        assistant_only_loss=chats,
        max_length=seq_len,
        dataset_num_proc=workers if workers > 1 else None,
        use_cpu=True,
        bf16=False,
    )

    def described(packed: Any) -> Figures:
        tokens = sum(map(sum, packed["seq_lengths"]))
        rows = packed.select_columns(["input_ids", "seq_lengths"]).with_format("numpy")
        samples = (r["input_ids"][a:b] for r in rows for a, b in pairwise([0, *accumulate(r["seq_lengths"])]))
        return {"tokens": tokens, "fill": tokens / (len(packed) * seq_len), "digest": digest_of(samples)}

    def prepare(path: Path) -> Callable[[], Figures]:
        files = str(path / "0.jsonl" if path.is_dir() else path)
        rows = datasets.Dataset.from_json(files, cache_dir=str(folder / "cache"))
        trainer = trl.SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer)
        return partial(described, trainer.train_dataset)

    return prepare


def floor_side(folder: Path, chats: bool, seq_len: int, workers: int) -> Side:
    pool = multiprocessing.get_context("spawn").Pool(workers, _tools, (folder,))

    def prepare(path: Path) -> Callable[[], Figures]:
        path = path / "0.jsonl" if path.is_dir() else path
        spans = list(pairwise(range(0, path.stat().st_size + (1 << 19), 1 << 19)))
        tokens = sum(pool.starmap(partial(_bare, folder, path), spans, 1))
        return lambda: {"tokens": tokens}

    return prepare


@cache
def _tools(folder: Path) -> tuple[Any, Any]:
    import tokie

    from headrace.plugins.chat.jinja import compile_template

    tokenizer = tokie.Tokenizer.from_json(str(folder / "tokenizer/tokenizer.json"))
    return tokenizer, compile_template(template("qwen2_5").read_text(), date.today(), {})


def _bare(folder: Path, path: Path, start: int, end: int) -> int:
    """Parses the lines that begin in a span, renders each once, and tokenizes them."""
    import msgspec

    tokenizer, chat = _tools(folder)
    with path.open("rb") as file:
        file.seek(start)
        start += len(file.readline()) if start else 0
        data = file.read(end - start) + file.readline() if start <= end else b""
    texts = [each.get("text") or chat(**each) for each in msgspec.json.Decoder().decode_lines(data)]
    return len(tokenizer.encode_batch_flat(texts, add_special_tokens=False)[0])


def one(side: str, inputs: str, chats: bool, seq_len: int, workers: int) -> Figures:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer").symlink_to(Path(inputs, "tokenizer"))
        sides = {"headrace": headrace_side, "trl": trl_side, "floor": floor_side}
        prepare = sides[side](Path(folder), chats, seq_len, workers)
        prepare(Path(inputs, "warm"))
        ready = time.perf_counter()
        described = prepare(Path(inputs, "data.jsonl"))
        end = time.perf_counter()
        return described() | {"seconds": end - ready, "with_start_up": end - start}


def write_inputs(lines: list[str], inputs: Path) -> None:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(MODEL).save_pretrained(inputs / "tokenizer")
    (inputs / "data.jsonl").write_text("".join(lines[12:]))
    (inputs / "warm").mkdir()
    for number in range(4):  # blank lines make each file a part, so that every worker gets one
        (inputs / "warm" / f"{number}.jsonl").write_text("".join(lines[number:12:4]) + " " * (1 << 20) + "\n")


def compare(data: str, *chosen: str) -> list[Line]:
    from headrace.parallel.machine import available_cores

    lines = []
    for name, (read, count, seq_len, target) in WORKLOADS.items():
        if chosen and not any(word in name for word in chosen):
            continue
        with tempfile.TemporaryDirectory() as inputs:
            write_inputs(list(distinct_lines(read(Path(data)), count)), Path(inputs))
            sides, given = (
                ("trl", "headrace", "floor"),
                (inputs, read is not prose, seq_len, available_cores()),
            )
            runs = [apart("benchmarks.prepare", side, *given) for side in sides * RUNS]
        theirs, ours, floor = (medians(runs[number :: len(sides)]) for number in range(len(sides)))
        if ours["digest"] != theirs["digest"] or ours["tokens"] < 15e6:
            raise SystemExit(f"{name}: the samples differ, or are too few: {ours}, {theirs}")
        ratio, shown = theirs["seconds"] / ours["seconds"], "{seconds:.2f} s ({with_start_up:.1f} s)".format
        result = f"{ratio:.1f}x (floor {theirs['seconds'] / floor['seconds']:.1f}x)"
        work = f"Prepare {name}, {ours['tokens'] / 1e6:.1f}M tokens"
        lines.append(
            Line(work, f"TRL: {shown(**theirs)}", shown(**ours), result, f"{target}x", ratio >= target)
        )
        if read is gsm8k:
            fills = f"TRL: {theirs['fill']:.2%}", f"{ours['fill']:.2%}"
            lines.append(Line("Row fill on GSM8K at 2,048", *fills, "", "99.5%", ours["fill"] >= 0.995))
    return lines


if __name__ == "__main__":
    serve(one, compare)
