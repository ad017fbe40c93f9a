"""Reads a run's metrics.jsonl, which `headrace.training.tracking` writes."""

import json
from typing import Any, TypedDict

from headrace.store.paths import StorePath


class TrainingTotals(TypedDict):
    """The totals over all steps of a run."""

    tokens: int
    computed_tokens: int
    """The tokens that went through the model. Shared prefixes make them fewer than `tokens`."""
    seconds: float
    data_wait: float
    """The fraction of `seconds` that was spent waiting for batches."""


def read_metrics(run_folder: StorePath) -> list[dict[str, Any]]:
    """Return the logged lines: one for each training step, and one for each evaluation during training."""
    file = run_folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def sum_metrics(run_folder: StorePath) -> TrainingTotals:
    """Add up the tokens and the time of a run's training steps."""
    steps = [line for line in read_metrics(run_folder) if "seconds" in line]
    tokens = sum(step.get("tokens", 0) for step in steps)
    computed_tokens = sum(step.get("computed_tokens", step.get("tokens", 0)) for step in steps)
    wait_seconds = sum(step["waited_seconds"] for step in steps)
    total_seconds = sum(step["seconds"] for step in steps) + wait_seconds
    return {
        "tokens": round(tokens),
        "computed_tokens": round(computed_tokens),
        "seconds": total_seconds,
        "data_wait": wait_seconds / total_seconds if steps else 0.0,
    }
