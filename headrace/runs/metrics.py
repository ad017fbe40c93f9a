"""Reads back what `Tracking` has written of a run."""

import json
from typing import Any, TypedDict

from headrace.store.paths import StorePath


class TrainingTotals(TypedDict):
    """What a run's steps add up to."""

    tokens: int
    computed_tokens: int
    """The tokens that went through the model. Shared prefixes make them fewer than `tokens`."""
    seconds: float
    data_wait: float
    """The fraction of `seconds` that was spent waiting for batches."""


def read_metrics(run: StorePath) -> list[dict[str, Any]]:
    """The lines of its `metrics.jsonl`."""
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def sum_metrics(run: StorePath) -> TrainingTotals:
    steps = [line for line in read_metrics(run) if "seconds" in line]
    tokens = sum(step.get("tokens", 0) for step in steps)
    computed = sum(step.get("computed_tokens", step.get("tokens", 0)) for step in steps)
    seconds, waited = (sum(step[name] for step in steps) for name in ("seconds", "waited_seconds"))
    return {
        "tokens": round(tokens),
        "computed_tokens": round(computed),
        "seconds": seconds + waited,
        "data_wait": waited / (seconds + waited) if steps else 0.0,
    }
