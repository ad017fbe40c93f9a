"""Trains on a manifest. A run continues from its newest checkpoint, and a finished one is not repeated."""

import logging
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import JobError
from headrace.locks import locked
from headrace.store import DamagedError, writing_folder
from headrace.training.runs import Pending, Run
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model: Path
    steps: int


def unfinished(workspace: Workspace) -> Path | None:
    """The manifest of the run that this job began and did not finish."""
    return Pending(workspace, workspace.base_model).manifest()


def train(workspace: Workspace, manifest: Path) -> Trained:
    run = Run.of(workspace, manifest, workspace.base_model)
    pending = Pending(workspace, workspace.base_model)
    busy = f"Another process is training this run ({run.folder}). Wait for it, or stop it."
    with locked(run.folder / "lock", if_busy=busy):
        if run.model.exists():
            log.info("This run has finished before, so nothing is trained.")
        else:
            pending.set(manifest)
            try:
                _train(workspace, manifest, run)
            except (JobError, DamagedError):
                pending.clear()  # the cure may be other data, or the same data built again
                raise
        pending.clear()
    return Trained(run.model, run.steps())


def _train(workspace: Workspace, manifest: Path, run: Run) -> None:
    # Pool workers import the steps, and must not pay for torch.
    from headrace.training.assembly import Assembly
    from headrace.training.loop import fit

    job = workspace.job
    assembly = Assembly(workspace, manifest, workspace.base_model, job.training)
    loader = assembly.loader("train", None if job.training.steps else job.training.epochs or 1)
    steps = job.training.steps or loader.steps
    assert steps is not None
    assembly.announce(loader, steps)
    run.begin(steps)
    fit(job, assembly.setup, assembly.learner, loader, steps, run.folder, assembly.score)
    with writing_folder(run.model) as draft:
        assembly.learner.save(draft)
