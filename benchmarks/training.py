"""Training SmolLM2-135M in fp32 without activation checkpointing, beside TRL's `SFTTrainer`.

    python -m benchmarks.training DATA [WORK...]

Both train for one epoch on the same samples, with fused AdamW. The time runs from before the first step to
after the last. Their losses on those samples, before training, must be equal.
"""

import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.inputs import MODEL, drone, gsm8k, template

# The records, how many of them, the rows of a step, and the target.
WORKLOADS = {"GSM8K": (gsm8k, 36, 2, 1.7), "drone": (drone, 8, 8, 6)}
SEQ_LEN = 2048


def masking_template() -> str:
    """TRL's copy of Qwen 2.5's, without the line break after a reply among the trained tokens."""
    head, opening, rest = template("qwen2_5_training").read_text().partition("{%- generation %}")
    reply, closing, tail = rest.partition("{%- endgeneration %}")
    return head + opening + reply.replace("<|im_end|>\\n", "<|im_end|>") + closing + "{{- '\\n' }}" + tail


def trl_side(folder: Path, rows: int, setting: str, rate: float) -> Figures:
    import datasets
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = masking_template()
    options = trl.SFTConfig(
        str(folder / "out"),
        packing=setting == "packed",
        assistant_only_loss=True,
        max_length=SEQ_LEN,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=rows,
        num_train_epochs=1,
        learning_rate=rate,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
    )
    records = [json.loads(line) for line in (folder / "data.jsonl").open()]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    data = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    trainer = trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer)
    start = time.perf_counter()
    trainer.train()
    seconds, steps = time.perf_counter() - start, trainer.state.log_history
    return {"seconds": seconds, "tokens": steps[-2]["num_tokens"], "loss": steps[0]["loss"]}


def headrace_side(folder: Path, rows: int, setting: str, rate: float) -> Figures:
    from headrace import steps
    from headrace.flows import order
    from headrace.training.assembly import Assembly
    from headrace.training.logged import logged, totals
    from headrace.workspace import open_workspace

    job: Any = {"kind": "chat", "model": MODEL, "chat_template": str(template("qwen2_5")), "holdout": 0}
    job |= {"seq_len": SEQ_LEN, "sources": ["data.jsonl"], "train": {"rows_per_step": rows, "lr": rate}}
    (folder / "job.yaml").write_text(json.dumps(job))
    with open_workspace(folder / "job.yaml", folder / "store", workers=1) as workspace:
        manifest = order.build(steps, workspace).manifest
        assembly = Assembly(workspace, manifest, workspace.base_model, workspace.job.training)
        feed, _, run = assembly.planned(), assembly.learner, Path(tempfile.mkdtemp(dir=folder))
        start = time.perf_counter()
        assembly.fit(feed, run)
        return totals(run) | {"seconds": time.perf_counter() - start, "loss": logged(run)[0]["loss"]}


def one(side: str, folder: str, rows: int, setting: str) -> Figures:
    figures = {"trl": trl_side, "headrace": headrace_side}[side](Path(folder), rows, setting, 2e-5)
    return figures | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def compare(data: str, *chosen: str) -> list[Line]:
    lines = []
    for name, (read, count, rows, target) in WORKLOADS.items():
        if chosen and name not in chosen:
            continue
        with tempfile.TemporaryDirectory() as folder:
            records = read(Path(data))[:count]
            Path(folder, "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
            runs = [
                apart("benchmarks.training", s, folder, rows, "packed") for s in ("trl", "headrace") * RUNS
            ]
        theirs, ours = medians(runs[::2]), medians(runs[1::2])
        if ours["tokens"] != theirs["tokens"] or abs(ours["loss"] / theirs["loss"] - 1) > 1e-3:
            raise SystemExit(f"{name}: the tokens or the losses differ: {ours}, {theirs}")
        ratio = theirs["seconds"] / ours["seconds"]
        peer, own = (
            f"{e['tokens'] / e['seconds']:,.0f} a second, {e['memory']:.1f} GiB" for e in (theirs, ours)
        )
        met = ratio >= target and ours["memory"] <= theirs["memory"]
        work = f"Train on {name}, {ours['tokens']:,} tokens"
        lines.append(Line(work, f"TRL: {peer}", own, f"{ratio:.2f}x", f"{target}x, no more memory", met))
    return lines


if __name__ == "__main__":
    serve(one, compare)
