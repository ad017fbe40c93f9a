"""Training SmolLM2-135M in fp32 without activation checkpointing, beside TRL's `SFTTrainer`.

    python -m benchmarks.training DATA [WORK...]

Each step holds all samples, so both sides take the same steps, with fused AdamW, and must log the same
losses. The time runs from before the first step to after the last.
"""

import json
import resource
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.inputs import MODEL, drone, gsm8k, template

# The records, how many of them, the rows that they fill, the steps, and the target.
WORKLOADS = {"GSM8K": (gsm8k, 17, 2, 2, 1.7), "drone": (drone, 8, 8, 1, 6)}
RATE = 2e-5
SEQ_LEN = 2048


def masking_template() -> str:
    """TRL's copy of Qwen 2.5's, without the line break after a reply among the trained tokens."""
    head, opening, rest = template("qwen2_5_training").read_text().partition("{%- generation %}")
    reply, closing, tail = rest.partition("{%- endgeneration %}")
    return head + opening + reply.replace("<|im_end|>\\n", "<|im_end|>") + closing + "{{- '\\n' }}" + tail


def trl_side(folder: Path, rows: int, count: int, packing: bool = True) -> Figures:
    import datasets
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = masking_template()
    records = [json.loads(line) for line in (folder / "data.jsonl").open()]
    options = trl.SFTConfig(
        str(folder / "out"),
        packing=packing,
        assistant_only_loss=True,
        max_length=SEQ_LEN,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=rows if packing else len(records),
        num_train_epochs=count,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    data = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    trainer = trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer)
    start = time.perf_counter()
    trainer.train()
    seconds, steps = time.perf_counter() - start, trainer.state.log_history
    return {"seconds": seconds, "tokens": steps[-2]["num_tokens"], "loss": steps[-2]["loss"]}


def headrace_side(folder: Path, rows: int, count: int) -> Figures:
    from headrace.flows.prepare import prepare_data
    from headrace.runs.metrics import read_metrics, sum_metrics
    from headrace.training.builder import RunBuilder
    from headrace.workspace import open_workspace

    job: Any = {"kind": "chat", "model": MODEL, "chat_template": str(template("qwen2_5")), "holdout": 0}
    train = {"rows_per_step": rows, "epochs": count, "lr": RATE, "warmup": 0, "decay": "none"}
    job |= {"seq_len": SEQ_LEN, "sources": ["data.jsonl"], "train": train}
    (folder / "job.yaml").write_text(json.dumps(job))
    with open_workspace(folder / "job.yaml", folder / "store", workers=1) as workspace:
        manifest = prepare_data(workspace).manifest
        builder = RunBuilder(workspace, manifest, workspace.base_model, workspace.job.training)
        feed, _, run = builder.manifest_feed(), builder.learner, Path(tempfile.mkdtemp(dir=folder))
        start = time.perf_counter()
        builder.fit(feed, run, lambda _: {})
        return sum_metrics(run) | {
            "seconds": time.perf_counter() - start,
            "loss": read_metrics(run)[-1]["loss"],
        }


def one(side: str, folder: str, rows: int, count: int) -> Figures:
    sides = {"packed": trl_side, "unpacked": partial(trl_side, packing=False), "headrace": headrace_side}
    figures = sides[side](Path(folder), rows, count)
    return figures | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def compare(data: str, *chosen: str) -> list[Line]:
    lines = []
    for name, (read, size, rows, count, target) in WORKLOADS.items():
        if chosen and name not in chosen:
            continue
        # Where a row holds one sample, packing changes nothing.
        sides = ["headrace", "packed", *["unpacked"] * (size > rows)]
        with tempfile.TemporaryDirectory() as folder:
            records = read(Path(data))[:size]
            Path(folder, "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
            runs = [apart("benchmarks.training", side, folder, rows, count) for side in sides * RUNS]
        ours, *peers = (medians(runs[number :: len(sides)]) for number in range(len(sides)))
        for side, theirs in zip(sides[1:], peers, strict=True):
            if ours["tokens"] != theirs["tokens"] or abs(ours["loss"] / theirs["loss"] - 1) > 1e-3:
                raise SystemExit(f"{name}: the tokens or the losses differ: {ours}, {theirs}")
            ratio = theirs["seconds"] / ours["seconds"]
            peer, own = (
                f"{e['tokens'] / e['seconds']:,.0f} tokens/s, {e['memory']:.1f} GiB" for e in (theirs, ours)
            )
            met = side == "unpacked" or (ratio >= target and ours["memory"] <= theirs["memory"])
            work = f"Train on {name}" if side == "packed" else f"Train on {name} beside one sample a pass"
            aim = f"{target}x, no more memory" if side == "packed" else "none"
            lines.append(Line(work, f"TRL, {side}: {peer}", own, f"{ratio:.2f}x", aim, met))
    return lines


if __name__ == "__main__":
    serve(one, compare)
