"""Reports a run's progress: to the log, to `metrics.jsonl`, and to the job's tracker."""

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
from headrace.store.paths import StorePath, copy_file, write_file

log = logging.getLogger(__name__)

FORMAT = 1

_USUAL = ("loss", "lr", "grad_norm", "tokens", "computed_tokens")


class Tracking:
    def __init__(self, job: Job, setup: Setup, folder: StorePath, done: int, steps: int | None) -> None:
        self._job, self._device, self._first, self._steps = job, setup.device, done, steps
        # An object cannot be appended to, so a remote store gets a copy with each checkpoint.
        local = setup.store.local / "runs" / folder.name if setup.store.remote else folder
        assert isinstance(local, Path)
        self._file, self._stored = local / "metrics.jsonl", folder / "metrics.jsonl"
        write_file(self._file, b"".join(_lines_through(self._stored, done)))
        self._tracker = _open_tracker(job, local) if job.execution.tracker else None
        self._bar = progress.bar("train", steps, "step", done=done)
        self._start, self._waited, self._worked = time.monotonic(), 0.0, 0.0

    def step(self, done: int, metrics: dict[str, float], seconds: float, waited: float) -> None:
        """`waited` is the time before the step in which its batch was not ready."""
        self._waited, self._worked = self._waited + waited, self._worked + seconds
        share = self._waited / (self._waited + self._worked)
        speed, memory = metrics.get("tokens", 0) / seconds, self._peak_memory() / 2**30
        values = {**metrics, "tokens_per_second": speed, "memory_gib": memory}
        values |= {"seconds": seconds, "waited_seconds": waited, "data_wait": share}
        place, left = f"step {done}", ""
        if self._steps:
            pace = (time.monotonic() - self._start) / (done - self._first)
            values["seconds_left"] = pace * max(self._steps - done, 0)
            place, left = (
                f"{place}/{self._steps}",
                f"  {timedelta(seconds=round(values['seconds_left']))} left",
            )
        self._record(done, values)
        self._bar.update()
        if done % self._job.execution.log_every == 0 or done == self._steps:
            own = "".join(f"  {name} {value:.3g}" for name, value in metrics.items() if name not in _USUAL)
            log.info(
                f"{place}  loss {metrics['loss']:.4f}{own}  lr {metrics['lr']:.2e}  "
                f"{speed:,.0f} tokens/s  {memory:.1f} GiB  data wait {share:.2%}{left}"
            )

    def evaluation(self, done: int, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
        self._record(done, {f"held_out/{name}": value for name, value in numbers.items()})
        log.info("step %d  held out: %s", done, "  ".join(f"{k} {v:.4f}" for k, v in numbers.items()))

    def flush(self) -> None:
        if self._stored != self._file:
            copy_file(self._file, self._stored)

    def close(self) -> None:
        self.flush()
        self._bar.close()
        if self._tracker:
            self._tracker.finish()

    def _record(self, done: int, values: dict[str, float]) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps({"format": FORMAT, "step": done, **values}) + "\n")
        if self._tracker:
            self._tracker.log(values, step=done)

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _lines_through(file: StorePath, step: int) -> list[bytes]:
    """Steps after the checkpoint are about to be taken again."""
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    return [line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= step]


def _open_tracker(job: Job, folder: Path) -> Any:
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
