"""Trains on a manifest or a queue. A run continues where it was, and a finished one is not repeated."""

import logging
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from headrace.accounts import Account
from headrace.errors import DivergedError, JobError
from headrace.job import JobSource
from headrace.locks import locked
from headrace.models import Model, find_model
from headrace.rounds.conversion import Build
from headrace.rounds.journal import Journal
from headrace.store import DamagedError, touch, writing_folder
from headrace.training.runs import Pending, Run
from headrace.workspace import Workspace

if TYPE_CHECKING:
    from headrace.training.assembly import Assembly

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model: Path
    steps: int
    rounds: tuple[int, Account] | None
    """For a queue: how many there were, and the account of their records."""


def unfinished(workspace: Workspace) -> Path | None:
    """The manifest of the run that this job began and did not finish."""
    return Pending(workspace).manifest()


def finish(workspace: Workspace) -> None:
    """Lets the job move on to newer data. A run counts as unfinished until its model has been scored."""
    Pending(workspace).clear()


def starting_run(workspace: Workspace, manifest: Path) -> str | None:
    """The run whose model training starts from, or None for the job's own. A run settles that once."""
    if workspace.job.training.start_from == "base":
        return None
    pending = Pending(workspace)
    base, current = pending.base_model(), workspace.history.current
    if recorded := Run.of(workspace, manifest, base, pending.turn()).recorded():
        return cast(str | None, recorded["started_from"])
    its = Run(workspace.history.model(current).parent, {}).recorded() if current else None
    # A new commit of the same hub model is no reason to give up what has been learnt.
    if its and its["weights"] != base.identity and not (base.revision and its["model"] == base.name):
        log.warning(
            "The current model comes from other weights than %s, so this run starts from that.", base.name
        )
        return None
    return current


def train(workspace: Workspace, manifest: Path, start: str | None, build_round: Build) -> Trained:
    pending = Pending(workspace)
    base = pending.base_model()
    run = Run.of(workspace, manifest, base, pending.turn())
    run.description["started_from"] = start
    busy = f"Another process is training this run ({run.folder}). Wait for it, or stop it."
    with locked(run.folder / "lock", if_busy=busy):
        touch(run.folder)
        if run.model.exists():
            log.info("This run has finished before, so nothing is trained.")
        else:
            pending.set(manifest, base, run)
            try:
                run = _train(workspace, manifest, run, base, build_round)
            except (JobError, DamagedError) as error:
                # The cure may be other data, or the same data built again. Other faults spare the progress.
                if isinstance(error, DivergedError | DamagedError) or not run.has_checkpoint():
                    pending.clear()
                raise
    return Trained(run.model, run.recorded()["steps"], Journal(run.folder).summary() if run.turn else None)


def _train(workspace: Workspace, manifest: Path, run: Run, base: Model, build_round: Build) -> Run:
    # Pool workers import the steps, and must not pay for torch.
    from headrace.rounds.feed import LeaseLost
    from headrace.training.assembly import Assembly

    job, source = workspace.job, workspace.job.leased_source
    training = job.training
    if start := run.description["started_from"]:
        log.info("Starting from the model of the run %s.", start)
        base = find_model(str(workspace.history.model(start)), job.folder)
        training = training.model_copy(update={"init": "pretrained", "lr": training.peak_lr})
    run.record(training.steps)
    while True:
        assembly = Assembly(workspace, manifest, base, training)
        try:
            steps = (
                _from_queue(workspace, assembly, run, source, build_round)
                if source
                else assembly.fit(assembly.planned(), run.folder)
            )
            break
        except LeaseLost as lost:
            log.warning("%s Training goes on from the checkpoint.", lost)
    if source and not steps:
        return _without_steps(workspace, run, source)
    run.record(steps)
    with writing_folder(run.model) as draft:
        assembly.learner.save(draft)
    return run


def _from_queue(workspace: Workspace, assembly: "Assembly", run: Run, source: JobSource, build: Build) -> int:
    from headrace.rounds.feed import Rounds

    for other in run.abandoned():
        if kept := Journal(other).summary()[1].kept:
            log.warning(
                f"An unfinished run of this job with other settings has used up {kept:,} records, which this "
                f"one will not see. Its checkpoints are in {other}, and its settings in run.json there."
            )
    queue = workspace.queue(source)
    with closing(queue):
        return assembly.fit(
            Rounds(workspace, source, queue, run.folder, build, assembly.learner.publish), run.folder
        )


def _without_steps(workspace: Workspace, run: Run, source: JobSource) -> Run:
    dropped = ", ".join(f"{n:,} {reason}" for reason, n in Journal(run.folder).summary()[1].dropped.items())
    shutil.rmtree(
        run.folder / "rounds"
    )  # the next try takes a new snapshot, and the model that is current then
    (run.folder / "run.json").unlink()
    cause = f"every record was dropped ({dropped})" if dropped else "no record is eligible"
    if run.previous is None:
        raise JobError(f"{source.name}: {cause}, so there is nothing to train on.")
    log.info("%s: %s, so the model of the last run stands.", source.name, cause)
    with closing(workspace.queue(source)) as queue:
        if queue.settings.follow:
            queue.publish(queue.global_step(), run.previous.model)
    return run.previous
