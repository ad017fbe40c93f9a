"""DPO on PandaLM's pairs with SmolLM2-135M, beside TRL's `DPOTrainer`.

    python -m benchmarks.preferences DATA [MODE...]

Both sides get the same token ids, and take one pass over the same random pairs in steps of the same size. The
time includes the reference's pass from a cold cache, and neither side's loading of models or tokenizing.
"""

import json
import random
import resource
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.comparing import RUNS, Figures, Line, apart, medians, serve
from benchmarks.inputs import MODEL

RECORDS, STEPS, RATE, TARGET = 36, 2, 5e-6, 2.5
# Pairs in a pass, and whether the reference's logprobs are computed beforehand.
TRL_SETTINGS = ("1 first", "1 live", "2 first", "4 first")


def write_job(folder: Path, mode: str, rows: int = 1) -> Path:
    train = {"rows_per_step": rows, "lr": RATE, "warmup": 0, "decay": "none", "precision": mode}
    job = {"kind": "preference", "model": MODEL, "sources": ["data.json"], "holdout": 0, "train": train}
    (folder / "job.yaml").write_text(json.dumps(job | {"seq_len": 1024}))
    return folder / "job.yaml"


def export_pairs(folder: Path) -> int:
    """Write the ids that Headrace trains on, for TRL, and return the number of packed rows."""
    from headrace import load
    from headrace.flows.prepare import prepare_data
    from headrace.plugins.language.rows import list_sequences
    from headrace.workspace import open_workspace

    with open_workspace(write_job(folder, "fp32"), folder / "store", workers=1) as workspace:
        batches = list(load(prepare_data(workspace).manifest, rows_per_step=1, epochs=1))
    sequences = [each for batch in batches for each in list_sequences(batch)]
    pairs = [
        {
            "prompt_ids": chosen.ids[~chosen.is_target].tolist(),
            "chosen_ids": chosen.ids[chosen.is_target].tolist(),
            "rejected_ids": rejected.ids[rejected.is_target].tolist(),
        }
        for chosen, rejected in zip(sequences[::2], sequences[1::2], strict=True)
    ]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    return len(batches)


def trl_side(folder: Path, mode: str, setting: str) -> Figures:
    import datasets
    import torch
    import transformers
    import trl

    pairs, size = json.loads((folder / "pairs.json").read_text()), int(setting.split()[0])
    is_first = setting.endswith("first")
    options = trl.DPOConfig(
        str(folder / "out"),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=-(-len(pairs) // (size * STEPS)),
        precompute_ref_log_probs=is_first,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        use_cpu=True,
        bf16=mode == "bf16",
    )
    reference_seconds = 0.0

    class Trainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: object) -> Any:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any) -> Any:  # the constructor calls it
            nonlocal reference_seconds
            start = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments)
            reference_seconds += time.perf_counter() - start
            return dataset

    datasets.disable_caching()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = Trainer(model, args=options, train_dataset=datasets.Dataset.from_list(pairs))
    start = time.perf_counter()
    steps = trainer.train().global_step
    if is_first and not reference_seconds:
        raise SystemExit("TRL's reference pass was not timed.")
    return {"seconds": time.perf_counter() - start + reference_seconds, "pairs": len(pairs), "steps": steps}


def headrace_side(folder: Path, mode: str, rows: int) -> Figures:
    from headrace.flows.prepare import prepare_data
    from headrace.runs.metrics import sum_metrics
    from headrace.training.builder import RunBuilder
    from headrace.workspace import open_workspace

    store = Path(tempfile.mkdtemp(dir=folder))
    with open_workspace(write_job(folder, mode, -(-rows // STEPS)), store, workers=1) as workspace:
        manifest = prepare_data(workspace).manifest
        builder = RunBuilder(workspace, manifest, workspace.base_model, workspace.job.training)
        feed, _, run = builder.manifest_feed(), builder.learner, store / "run"
        start = time.perf_counter()
        steps = builder.fit(feed, run, lambda _: {})
        seconds = time.perf_counter() - start
    pairs = sum(group.samples for group in builder.setup.manifest.groups("train"))
    totals = sum_metrics(run, None)
    return {
        "seconds": seconds,
        "pairs": pairs,
        "steps": steps,
        "computed": totals["computed_tokens"] / totals["tokens"],
    }


def one(side: str, folder: str, mode: str, rows: int) -> Figures:
    figures = (
        headrace_side(Path(folder), mode, rows) if side == "headrace" else trl_side(Path(folder), mode, side)
    )
    return figures | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def compare_mode(folder: str, mode: str, rows: int) -> Line:
    """Each setting of TRL gets one run. The fastest then takes turns with Headrace."""
    run = partial(apart, "benchmarks.preferences")
    trials = {each: run(each, folder, mode, rows) for each in TRL_SETTINGS}
    setting = min(trials, key=lambda each: trials[each]["seconds"])
    runs = [trials[setting], *(run(side, folder, mode, rows) for side in (("headrace", setting) * RUNS)[:-1])]
    theirs, ours = medians(runs[::2]), medians(runs[1::2])
    if (ours["pairs"], ours["steps"]) != (theirs["pairs"], theirs["steps"]):
        raise SystemExit(f"The pairs or the steps differ: {ours}, {theirs}")
    ratio = theirs["seconds"] / ours["seconds"]
    peer, own = (f"{e['pairs'] / e['seconds']:.2f} pairs/s, {e['memory']:.1f} GiB" for e in (theirs, ours))
    met = ratio >= TARGET and ours["memory"] <= theirs["memory"]
    return Line(
        f"DPO on PandaLM in {mode}", f"TRL: {peer}", own, f"{ratio:.2f}x", f"{TARGET}x, no more memory", met
    )


def compare(data: str, *modes: str) -> list[Line]:
    from headrace.models.precision import has_fast_bf16

    records = json.loads(Path(data, "preference/pandalm/testset-v1.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data.json").write_text(json.dumps(random.Random(0).sample(records, RECORDS)))
        rows = export_pairs(Path(folder))
        return [
            compare_mode(folder, mode, rows) for mode in modes or ("fp32", "bf16")[: 1 + has_fast_bf16("cpu")]
        ]


if __name__ == "__main__":
    serve(one, compare)
