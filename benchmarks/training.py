"""Training SmolLM2-135M without activation checkpointing, beside TRL's `SFTTrainer`.

    python -m benchmarks.training DATA [WORK...]

Each step holds all samples, so both sides take the same steps, with fused AdamW, and must log the same
losses. The time runs from before the first step to after the last.
"""

import json
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.inputs import MODEL, Record, drone, gsm8k, template


class Workload(NamedTuple):
    read: Callable[[Path], list[Record]]
    records: int
    rows: int
    """The number of rows that the records fill."""
    steps: int
    target: float
    mode: str = "fp32"


WORKLOADS = {
    "GSM8K": Workload(gsm8k, 17, 2, 2, 1.7),
    "GSM8K with LoRA": Workload(gsm8k, 17, 2, 2, 1.7, "lora"),
    "GSM8K in bf16": Workload(gsm8k, 17, 2, 2, 1.7, "bf16"),
    "drone": Workload(drone, 8, 8, 1, 6),
}
# How TRL may fill a pass: with a packed row, with one sample, or with two that are padded.
TRL_SETTINGS = ("packed", "unpacked", "padded")
RATE, SEQ_LEN, ARITHMETIC_TARGET = 2e-5, 2048, 0.75


def masking_template() -> str:
    """TRL's copy of Qwen 2.5's, without the line break after a reply among the trained tokens."""
    head, opening, rest = template("qwen2_5_training").read_text().partition("{%- generation %}")
    reply, closing, tail = rest.partition("{%- endgeneration %}")
    return head + opening + reply.replace("<|im_end|>\\n", "<|im_end|>") + closing + "{{- '\\n' }}" + tail


def trl_side(folder: Path, work: Workload, setting: str) -> Figures:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = masking_template()
    records = [json.loads(line) for line in (folder / "data.jsonl").open()]
    packing, batch_size = setting == "packed", 1 + (setting == "padded")
    options = trl.SFTConfig(
        str(folder / "out"),
        packing=packing,
        assistant_only_loss=True,
        max_length=SEQ_LEN,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=work.rows if packing else -(-len(records) // batch_size),
        num_train_epochs=work.steps,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        use_cpu=True,
        bf16=work.mode == "bf16",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    data = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if work.mode == "lora" else None
    trainer = trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer, peft_config=lora)
    start = time.perf_counter()
    trainer.train()
    seconds, steps = time.perf_counter() - start, trainer.state.log_history
    return {"seconds": seconds, "tokens": steps[-2]["num_tokens"], "loss": steps[-2]["loss"]}


def headrace_side(folder: Path, work: Workload) -> Figures:
    import torch
    import transformers

    from benchmarks.arithmetic import count_operations, measure_rate
    from headrace.flows.prepare import prepare_data
    from headrace.runs.metrics import read_metrics, sum_metrics
    from headrace.training.builder import RunBuilder
    from headrace.workspace import open_workspace

    job: Any = {"kind": "chat", "model": MODEL, "chat_template": str(template("qwen2_5")), "holdout": 0}
    train = {"rows_per_step": work.rows, "epochs": work.steps, "lr": RATE, "warmup": 0, "decay": "none"}
    train |= {"lora": {}} if work.mode == "lora" else {"precision": work.mode}
    job |= {"seq_len": SEQ_LEN, "sources": ["data.jsonl"], "train": train}
    (folder / "job.yaml").write_text(json.dumps(job))
    with open_workspace(folder / "job.yaml", folder / "store", workers=1) as workspace:
        manifest = prepare_data(workspace).manifest
        builder = RunBuilder(workspace, manifest, workspace.base_model, workspace.job.training)
        feed, _, run = builder.manifest_feed(), builder.learner, Path(tempfile.mkdtemp(dir=folder))
        rate, start = measure_rate("cpu", torch.float32), time.perf_counter()
        builder.fit(feed, run, lambda _: {})
        seconds, totals = time.perf_counter() - start, sum_metrics(run, None)
        rate = (rate + measure_rate("cpu", torch.float32)) / 2
    targets = work.steps * builder.setup.manifest.sources[0].trained_tokens
    sizes = totals["computed_tokens"], targets, totals["tokens"] / work.steps / work.records
    operations = count_operations(transformers.AutoConfig.from_pretrained(MODEL), *sizes, is_frozen=False)
    figures = {"seconds": seconds, "loss": read_metrics(run)[-1]["loss"], "rate": rate}
    return totals | figures | {"share": operations / seconds / rate}


def one(side: str, folder: str, name: str) -> Figures:
    if side == "headrace":
        figures = headrace_side(Path(folder), WORKLOADS[name])
    else:
        figures = trl_side(Path(folder), WORKLOADS[name], side)
    return figures | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def compare_work(name: str, folder: str) -> list[Line]:
    """Each setting of TRL gets one run. The fastest then takes turns with Headrace."""
    work, run = WORKLOADS[name], partial(apart, "benchmarks.training")
    # Where a row holds one sample, packing changes nothing.
    trials = {each: run(each, folder, name) for each in TRL_SETTINGS[: 3 if work.records > work.rows else 1]}
    setting = min(trials, key=lambda each: trials[each]["seconds"])
    runs = [trials[setting], *(run(side, folder, name) for side in (("headrace", setting) * RUNS)[:-1])]
    theirs, ours = medians(runs[::2]), medians(runs[1::2])
    tolerance = 1e-2 if work.mode == "bf16" else 1e-3
    if ours["tokens"] != theirs["tokens"] or abs(ours["loss"] / theirs["loss"] - 1) > tolerance:
        raise SystemExit(f"{name}: the tokens or the losses differ: {ours}, {theirs}")
    ratio = theirs["seconds"] / ours["seconds"]
    peer, own = (f"{e['tokens'] / e['seconds']:,.0f} tokens/s, {e['memory']:.1f} GiB" for e in (theirs, ours))
    is_plain = work.mode == "fp32"
    met = ratio >= work.target and (ours["memory"] <= theirs["memory"] or not is_plain)
    aim = f"{work.target}x" + ", no more memory" * is_plain
    lines = [Line(f"Train on {name}", f"TRL, {setting}: {peer}", own, f"{ratio:.2f}x", aim, met)]
    if name == "GSM8K":
        share, rate = ours["share"], ours["rate"] / 1e9
        figures = f"Matrix products: {rate:.0f} GFLOP/s", f"{share * rate:.0f} GFLOP/s", f"{share:.0%}"
        lines.append(
            Line(
                "Useful arithmetic on GSM8K", *figures, f"{ARITHMETIC_TARGET:.0%}", share >= ARITHMETIC_TARGET
            )
        )
    return lines


def compare(data: str, *chosen: str) -> list[Line]:
    from headrace.models.precision import has_fast_bf16

    lines = []
    for name, work in WORKLOADS.items():
        if (not chosen or name in chosen) and (work.mode != "bf16" or has_fast_bf16("cpu")):
            with tempfile.TemporaryDirectory() as folder:
                records = work.read(Path(data))[: work.records]
                Path(folder, "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
                lines += compare_work(name, folder)
    return lines


if __name__ == "__main__":
    serve(one, compare)
