"""Trains on a manifest. A run continues from its newest checkpoint, and a finished one is not repeated."""

import logging
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import DivergedError, JobError
from headrace.locks import locked
from headrace.models import Model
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
    return Pending(workspace).manifest()


def finish(workspace: Workspace) -> None:
    """Lets the job move on to newer data. A run counts as unfinished until its model has been scored."""
    Pending(workspace).clear()


def train(workspace: Workspace, manifest: Path) -> Trained:
    pending = Pending(workspace)
    base = pending.base_model()
    run = Run.of(workspace, manifest, base)
    busy = f"Another process is training this run ({run.folder}). Wait for it, or stop it."
    with locked(run.folder / "lock", if_busy=busy):
        if run.model.exists():
            log.info("This run has finished before, so nothing is trained.")
        else:
            pending.set(manifest, base)
            try:
                _train(workspace, manifest, run, base)
            except (JobError, DamagedError) as error:
                # The cure may be other data, or the same data built again. Other faults spare the progress.
                if isinstance(error, DivergedError | DamagedError) or not run.has_checkpoint():
                    pending.clear()
                raise
    return Trained(run.model, run.steps())


def _train(workspace: Workspace, manifest: Path, run: Run, base: Model) -> None:
    # Pool workers import the steps, and must not pay for torch.
    from headrace.training.assembly import Assembly
    from headrace.training.loop import fit

    job = workspace.job
    assembly = Assembly(workspace, manifest, base, job.training)
    loader = assembly.loader("train", None if job.training.steps else job.training.epochs or 1)
    steps = job.training.steps or loader.steps
    assert steps is not None
    assembly.announce(loader, steps)
    run.begin(steps)
    fit(job, assembly.setup, assembly.learner, loader, steps, run.folder, assembly.score)
    with writing_folder(run.model) as draft:
        assembly.learner.save(draft)
