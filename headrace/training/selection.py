"""Follows a run's scores on the validation split, for `keep: best` and `patience`."""

import math
from dataclasses import dataclass
from typing import TypedDict

from headrace.errors import JobError
from headrace.job import Job
from headrace.scores import Metrics


class SelectionState(TypedDict):
    """What a checkpoint saves of a `Selection`."""

    best_step: int
    best_rank: list[float]
    """The best result of `rank_metrics`."""
    misses: int
    """The evaluations since the best."""


def rank_metrics(job: Job, metrics: Metrics) -> list[float]:
    """Return a key by which better validation metrics sort later: the main metric, and then a lower loss."""
    name = job.main_metric
    if name is None or metrics.get(name) is None:
        raise JobError(
            f"The validation split gives no `{name or 'metric'}` to choose by. `holdout` sets its size."
        )
    values = [metrics[name] if job.metrics[name] == "higher" else -metrics[name], -(metrics.get("loss") or 0)]
    return [value if math.isfinite(value) else -1e300 for value in values]


@dataclass
class Selection:
    """The best step so far. All ranks have the same."""

    job: Job
    state: SelectionState | None = None

    def record(self, step: int, metrics: Metrics) -> bool:
        """Take note of an evaluation, and return whether it is the best so far."""
        rank = rank_metrics(self.job, metrics)
        if self.state and rank <= self.state["best_rank"]:
            self.state["misses"] += 1
            return False
        self.state = {"best_step": step, "best_rank": rank, "misses": 0}
        return True

    @property
    def has_run_out_of_patience(self) -> bool:
        return bool(self.state and self.state["misses"] >= (self.job.training.patience or math.inf))

    @property
    def kept_step(self) -> int | None:
        """The step whose checkpoint becomes the model, or None if that is the last."""
        return self.state["best_step"] if self.state and self.job.training.keeps_best else None
