"""Reads a run's metrics.jsonl, which `headrace.training.tracking` writes."""

import json
import logging
from typing import Any, TypedDict

from headrace.store.paths import StorePath

log = logging.getLogger(__name__)


class TrainingTotals(TypedDict):
    """The totals over all steps of a run."""

    tokens: int
    computed_tokens: int
    """The tokens that went through the model. Shared prefixes make them fewer than `tokens`."""
    seconds: float
    data_wait: float
    """The fraction of `seconds` that was spent waiting for batches."""
    new_records: int | None
    """The records that the run's starting model had not seen. Both counts are None if they are not known."""
    replayed_records: int | None
    """The records that it had seen."""


def read_metrics(run_folder: StorePath) -> list[dict[str, Any]]:
    """Return the logged lines: one for each training step, and one for each evaluation during training."""
    file = run_folder / "metrics.jsonl"
    lines = []
    for number, line in enumerate(file.read_bytes().splitlines() if file.exists() else [], 1):
        try:
            lines.append(json.loads(line))
        except ValueError:
            log.warning("%s:%d is damaged, and is left out of the run's curves and totals.", file, number)
    return lines


def sum_metrics(run_folder: StorePath, novelty: tuple[int, int] | None) -> TrainingTotals:
    """Add up the tokens and the time of a run's training steps. `novelty` is that of its `Seen`."""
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
        "new_records": novelty[0] if novelty else None,
        "replayed_records": novelty[1] if novelty else None,
    }
