"""Logs a run's metrics: to the terminal, to `metrics.jsonl` and to the job's experiment tracker."""

import json
import logging
import resource
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from headrace import progress
from headrace.errors import JobError
from headrace.job import Job
from headrace.plugin.learner import Setup
from headrace.runs.metrics import read_metrics
from headrace.store.paths import StorePath, copy_file, write_file

log = logging.getLogger(__name__)

FORMAT = 1

# Any other metric of a step is the objective's, and is added to the log line after the loss.
_STANDARD_METRICS = ("loss", "lr", "grad_norm", "tokens", "computed_tokens")


class MetricsLogger:
    """Records the metrics of each step and evaluation, and shows the progress bar. Only rank 0 has one.

    `start_step` is the number of steps that the restored checkpoint had taken. Later lines are removed from
    `metrics.jsonl`, because those steps are about to be taken again.
    """

    def __init__(
        self, job: Job, setup: Setup, folder: StorePath, start_step: int, total_steps: int | None
    ) -> None:
        self._job = job
        self._device = setup.device
        self._start_step = start_step
        self._total_steps = total_steps
        # An object cannot be appended to, so for a remote store the file is local, and `flush` uploads it.
        local_folder = setup.store.local / "runs" / folder.name if setup.store.is_remote else folder
        assert isinstance(local_folder, Path)
        self._local_file = local_folder / "metrics.jsonl"
        self._stored_file = folder / "metrics.jsonl"
        write_file(self._local_file, b"".join(_read_lines_through(self._stored_file, start_step)))
        self._tracker = _open_tracker(job, local_folder) if job.execution.tracker else None
        self._bar = progress.open_bar("train", total_steps, "step", done=start_step)
        self._start_time = time.monotonic()
        self._total_wait_seconds = 0.0
        self._total_step_seconds = 0.0

    def log_step(
        self, step: int, metrics: dict[str, float], step_seconds: float, wait_seconds: float
    ) -> None:
        """Record a step, counted from 1, and log a line every `log_every` steps and at the last.

        `wait_seconds` is how long the loop waited for the step's batch.
        """
        self._total_wait_seconds += wait_seconds
        self._total_step_seconds += step_seconds
        wait_fraction = self._total_wait_seconds / (self._total_wait_seconds + self._total_step_seconds)
        tokens_per_second = metrics.get("tokens", 0) / step_seconds
        memory_gib = self._peak_memory_bytes() / 2**30
        values = {
            **metrics,
            "tokens_per_second": tokens_per_second,
            "memory_gib": memory_gib,
            "seconds": step_seconds,
            "waited_seconds": wait_seconds,
            "data_wait": wait_fraction,
        }
        position = f"step {step}"
        time_left = ""
        if self._total_steps:
            seconds_per_step = (time.monotonic() - self._start_time) / (step - self._start_step)
            values["seconds_left"] = seconds_per_step * max(self._total_steps - step, 0)
            position += f"/{self._total_steps}"
            time_left = f"  {timedelta(seconds=round(values['seconds_left']))} left"
        self._record(step, values)
        self._bar.update()
        if step % self._job.execution.log_every == 0 or step == self._total_steps:
            objective_metrics = "".join(
                f"  {name} {value:.3g}" for name, value in metrics.items() if name not in _STANDARD_METRICS
            )
            log.info(
                f"{position}  loss {metrics['loss']:.4f}{objective_metrics}  lr {metrics['lr']:.2e}  "
                f"{tokens_per_second:,.0f} tokens/s  {memory_gib:.1f} GiB  "
                f"data wait {wait_fraction:.2%}{time_left}"
            )

    def log_evaluation(self, step: int, split: str, metrics: Mapping[str, Any]) -> None:
        """Record and log those metrics that are floats. They are recorded as `SPLIT/NAME`."""
        scalars = {name: value for name, value in metrics.items() if isinstance(value, float)}
        self._record(step, {f"{split}/{name}": value for name, value in scalars.items()})
        scores = "  ".join(f"{name} {value:.4f}" for name, value in scalars.items())
        log.info("step %d  %s: %s", step, split.replace("_", " "), scores)

    def flush(self) -> None:
        """Upload `metrics.jsonl` if the store is remote. The loop calls this before each checkpoint."""
        if self._stored_file != self._local_file:
            copy_file(self._local_file, self._stored_file)

    def close(self) -> None:
        self.flush()
        self._bar.close()
        if self._tracker:
            self._tracker.finish()

    def _record(self, step: int, values: dict[str, float]) -> None:
        """Append a line to `metrics.jsonl`, and send the same values to the tracker."""
        with self._local_file.open("a") as file:
            file.write(json.dumps({"format": FORMAT, "step": step, **values}) + "\n")
        if self._tracker:
            self._tracker.log(values, step=step)

    def _peak_memory_bytes(self) -> int:
        """Return the peak of allocated CUDA memory, or on a CPU the process's peak resident set size."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _read_lines_through(file: StorePath, step: int) -> list[bytes]:
    """Return the lines of a metrics file up to and including `step`, without any that a crash has damaged."""
    return [f"{json.dumps(line)}\n".encode() for line in read_metrics(file.parent) if line["step"] <= step]


def _open_tracker(job: Job, folder: Path) -> Any:
    """Start the `accelerate` tracker that `train.tracker` names. `folder` is the run's local folder."""
    from accelerate import PartialState, tracking

    name = str(job.execution.tracker)
    if name not in map(str, tracking.get_available_trackers()):
        raise JobError(f"train.tracker: {name} is not installed. Install Headrace with its `{name}` extra.")
    PartialState()  # trackers ask it which process is the main one
    options: dict[str, dict[str, Any]] = {
        "tensorboard": {"logging_dir": folder / "tensorboard"},
        "wandb": {"id": folder.name, "resume": "allow", "dir": folder},
        "mlflow": {"run_name": folder.name},
    }
    tracker = tracking.LOGGER_TYPE_TO_CLASS[name](job.name, **options[name])
    tracker.start()
    return tracker
