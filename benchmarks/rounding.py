"""What rounding to bf16 costs the demo's model: in the update, as Headrace measures it, and in held-out loss.

python -m benchmarks.rounding
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.driving import EXAMPLES, headrace
from headrace.models.resolve import find_model

RUNS = {
    "LoRA at 1e-3": ["train.lr=1e-3"],
    "LoRA at 2e-4": ["train.lr=2e-4"],
    "Full at 3e-4": ["train.lora=null", "train.lr=3e-4"],
    "Full at 1e-4": ["train.lora=null", "train.lr=1e-4"],
    "Full at 2e-5": ["train.lora=null", "train.lr=2e-5"],
}


def measure(settings: list[str], folder: Path) -> tuple[float, float]:
    """Return the shares of the update and of the gain in loss that rounding takes back."""
    flags = [
        flag for each in (*settings, "train.save_precision=fp32", "gate=false") for flag in ("--set", each)
    ]
    flags += [EXAMPLES / "demo/job.yaml", "--direct", "--store", folder / "store"]
    report = headrace("run", *flags)
    AutoModelForCausalLM.from_pretrained(report["model"], dtype=torch.bfloat16).save_pretrained(
        folder / "bf16"
    )
    AutoTokenizer.from_pretrained(report["model"]).save_pretrained(folder / "bf16")
    rounded = headrace("evaluate", *flags, "--model", folder / "bf16")["metrics"]["loss"]
    before, after = (report["metrics"][phase]["loss"] for phase in ("before", "after"))

    base = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", folder).with_weights()
    old, new = (load_file(Path(model, "model.safetensors")) for model in (base, report["model"]))
    lost = sum(((weight - weight.bfloat16()) * (weight - old[name])).sum() for name, weight in new.items())
    update = sum((weight - old[name]).square().sum() for name, weight in new.items())
    return float(lost / update), (rounded - after) / (before - after)


if __name__ == "__main__":
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print("| {} | {:.1%} | {:.1%} |".format(name, *measure(settings, Path(scratch))), flush=True)
