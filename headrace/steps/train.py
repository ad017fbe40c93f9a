"""Trains on a manifest or a queue. A run continues where it was, and a finished one is not repeated."""

import logging
from contextlib import closing
from dataclasses import dataclass
from typing import cast

from headrace.errors import CorruptFileError, DivergedError, JobError, LeaseLostError
from headrace.job.job import JobSource
from headrace.models import Model
from headrace.rounds.journal import Journal
from headrace.rounds.prepare import BuildRound
from headrace.runs.run import Run, UnfinishedRun
from headrace.shards.accounting import Account
from headrace.steps.fit import fit_run
from headrace.store.paths import StorePath, hold_lock, remove_folder, touch
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    model: StorePath
    steps: int
    rounds: tuple[int, Account] | None
    """For a queue: how many there were, and the account of their records."""


def unfinished(workspace: Workspace) -> StorePath | None:
    """The manifest of the run that this job began and did not finish."""
    return UnfinishedRun(workspace).manifest()


def finish(workspace: Workspace) -> None:
    """Lets the job move on to newer data. A run counts as unfinished until its model has been scored."""
    UnfinishedRun(workspace).clear()


def starting_run(workspace: Workspace, manifest: StorePath) -> str | None:
    """The run whose model training starts from, or None for the job's own. A run settles that once."""
    if workspace.job.training.start_from == "base":
        return None
    pending = UnfinishedRun(workspace)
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


def train(
    workspace: Workspace, manifest: StorePath, start: str | None, build_round: BuildRound
) -> TrainedModel:
    pending = UnfinishedRun(workspace)
    base = pending.base_model()
    run = Run.of(workspace, manifest, base, pending.turn())
    run.description["started_from"] = start
    busy = f"Another process is training this run ({run.folder}). Wait for it, or stop it."
    with hold_lock(run.folder / "lock", if_busy=busy):
        touch(run.folder)
        if run.model.exists():
            log.info("This run has finished before, so nothing is trained.")
        else:
            pending.set(manifest, base, run)
            try:
                run = _train(workspace, manifest, run, base, build_round)
            except (JobError, CorruptFileError) as error:
                # The cure may be other data, or the same data built again. Other faults spare the progress.
                if isinstance(error, DivergedError | CorruptFileError) or not run.has_checkpoint():
                    pending.clear()
                raise
    return TrainedModel(
        run.model, run.recorded()["steps"], Journal(run.folder).summary() if run.turn else None
    )


def _train(workspace: Workspace, manifest: StorePath, run: Run, base: Model, build_round: BuildRound) -> Run:
    run.record(workspace.job.training.steps)
    while True:
        try:
            steps = fit_run(workspace, manifest, run, base, build_round)
            break
        except LeaseLostError as lost:
            log.warning("%s Training goes on from the checkpoint.", lost)
    source = workspace.job.leased_source
    return _without_steps(workspace, run, source) if source and not steps else run


def _without_steps(workspace: Workspace, run: Run, source: JobSource) -> Run:
    dropped = ", ".join(f"{n:,} {reason}" for reason, n in Journal(run.folder).summary()[1].dropped.items())
    remove_folder(run.folder / "rounds")  # the next try takes a new snapshot, and the current model then
    (run.folder / "run.json").unlink()
    cause = f"every record was dropped ({dropped})" if dropped else "no record is eligible"
    if run.previous is None:
        raise JobError(f"{source.name}: {cause}, so there is nothing to train on.")
    log.info("%s: %s, so the model of the last run stands.", source.name, cause)
    with closing(workspace.queue(source)) as queue:
        if queue.settings.follow:
            queue.publish(queue.global_step(), run.previous.model)
    return run.previous
