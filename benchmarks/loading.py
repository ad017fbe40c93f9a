"""Shuffled batches of 8 x 2,048 packed GSM8K tokens, beside LitData's `TokensLoader`, per CPU second.

    python -m benchmarks.loading DATA

LitData gets Headrace's rows, and gives their ids alone. It is no dependency: `make bench` installs it.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import headrace
from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.driving import headrace as command
from benchmarks.inputs import MODEL, distinct_lines, gsm8k

ROWS, SEQ_LEN, EPOCHS, TARGET = 8, 2048, 10, 1.5


def litdata_batches(folder: str, manifest: str) -> Iterator[Any]:
    from litdata import StreamingDataset, TokensLoader

    rows = StreamingDataset(f"{folder}/litdata", item_loader=TokensLoader(SEQ_LEN), shuffle=True)
    for _ in range(EPOCHS):  # without a DataLoader, which only adds to its time
        held = []
        for row in rows:
            held.append(row)
            if len(held) == ROWS:
                yield torch.from_numpy(np.stack(held, dtype=np.int64))
                held = []
        yield from [torch.from_numpy(np.stack(held, dtype=np.int64))] if held else []


def headrace_batches(folder: str, manifest: str) -> Iterator[Any]:
    return (batch["input_ids"] for batch in headrace.load(manifest, rows_per_step=ROWS, epochs=EPOCHS))


def one(side: str, folder: str, manifest: str) -> Figures:
    batches = {"litdata": litdata_batches, "headrace": headrace_batches}[side]
    counts = sum(np.bincount(ids.numpy().ravel(), minlength=1 << 16) for ids in batches(folder, manifest))
    start = time.process_time()
    tokens = sum(ids.numel() for ids in batches(folder, manifest))
    rate = tokens / (time.process_time() - start)
    return {"rate": rate, "digest": int(counts[3:] @ np.arange(3, len(counts)) ** 2)}  # padding is below 3


def compare(data: str) -> list[Line]:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.jsonl").write_text("".join(distinct_lines(gsm8k(Path(data)), 68_000)))
        job = {"kind": "chat", "model": MODEL, "holdout": 0, "sources": ["data.jsonl"]}
        Path(folder, "job.yaml").write_text(json.dumps(job))
        manifest = command("prepare", Path(folder, "job.yaml"), "--direct")["manifest"]
        Path(folder, "litdata").mkdir()
        cache = Cache(f"{folder}/litdata", chunk_bytes="64MB", item_loader=TokensLoader())
        for number, batch in enumerate(headrace.load(manifest, rows_per_step=ROWS, epochs=1)):
            cache[number] = batch["input_ids"].numpy().ravel().astype(np.uint16)
        cache.done()
        cache.merge()
        runs = [apart("benchmarks.loading", s, folder, manifest) for s in ("litdata", "headrace") * RUNS]
    theirs, ours = medians(runs[::2]), medians(runs[1::2])
    if ours["digest"] != theirs["digest"]:
        raise SystemExit(f"The loaders give other tokens: {ours}, {theirs}")
    ratio, rates = ours["rate"] / theirs["rate"], (f"{each['rate'] / 1e6:.0f}M" for each in (theirs, ours))
    work, peer = "Load 8 x 2,048 batches, tokens a CPU second", f"LitData: {next(rates)}"
    return [Line(work, peer, next(rates), f"{ratio:.2f}x", f"{TARGET}x", ratio >= TARGET)]


if __name__ == "__main__":
    serve(one, compare)
