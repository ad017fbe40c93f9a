"""The `train` task: from a manifest or a queue to a trained model."""

import logging
from contextlib import closing

from headrace.errors import (
    CorruptFileError,
    DamagedFileError,
    DivergedError,
    HeadraceError,
    JobError,
    LeaseLostError,
    PassTooLargeError,
)
from headrace.job.job import JobSource
from headrace.models import Model
from headrace.orchestration.task import job_name, task
from headrace.rounds.prepare import BuildRound
from headrace.runs.history import history_of
from headrace.runs.journal import Journal
from headrace.runs.model_files import verify_model
from headrace.runs.run import Run
from headrace.runs.sampled import SampledRounds
from headrace.runs.seen import find_seen, forget_seen
from headrace.runs.unfinished import UnfinishedRun
from headrace.steps.fit import TrainedModel, fit_run
from headrace.store.paths import StorePath, hold_lock, remove_folder, touch
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@task("train", subject=job_name)
def train(workspace: Workspace, manifest: StorePath, run: Run, build_round: BuildRound) -> TrainedModel:
    """Train the job's model, resuming from the run's newest checkpoint. A finished run is not repeated.

    `build_round` prepares the records of each round, for a job that trains from a queue.
    """
    unfinished = UnfinishedRun(workspace)
    base = unfinished.base_model()
    busy = f"Another process is training this run ({run.folder}). Wait for it, or stop it."
    with hold_lock(run.folder / "lock", if_busy=busy):
        touch(run.folder)
        if run.model.exists():
            _discard_if_damaged(workspace, run)
        if run.model.exists():
            log.info("This run has finished before, so nothing is trained.")
        else:
            unfinished.set(manifest, base, run)
            forget_seen(workspace.store, run.id)
            try:
                run = _fit(workspace, manifest, run, base, build_round)
            except (JobError, CorruptFileError) as error:
                # If the fix may be other data, or the same data built again, the job must be free to prepare
                # anew. After any other error it stays on this manifest, to keep its checkpoints.
                if isinstance(error, DivergedError | CorruptFileError) or not run.has_checkpoint():
                    unfinished.clear()
                raise
            SampledRounds(run.folder).forget_draws()
            find_seen(workspace.store, run.id)  # saved now, while the run's data and ancestors are at hand
    rounds = Journal(run.folder).totals() if run.sequence_number else SampledRounds(run.folder).totals()
    return TrainedModel(run.model, run.read_steps(), rounds)


def _discard_if_damaged(workspace: Workspace, run: Run) -> None:
    """Remove a finished run's damaged model, so that it is trained again.

    Raise `DamagedFileError` if it is current, or comes from a queue, whose records cannot be had again.
    """
    try:
        verify_model(run.model)
    except DamagedFileError:
        if run.sequence_number or history_of(workspace).current == run.id:
            raise
        log.warning("The model %s is damaged, so it is trained again.", run.model)
        remove_folder(run.model)


def _fit(workspace: Workspace, manifest: StorePath, run: Run, base: Model, build_round: BuildRound) -> Run:
    """Take the run's steps, and return the run that holds the resulting model."""
    run.write_run_file(workspace.job.training.steps)
    while True:
        passes = _read_passes(run)
        try:
            steps = fit_run(workspace, manifest, run, base, build_round)
            break
        except HeadraceError as error:
            # If a rank of another node runs out of memory, only the file tells of it.
            has_shrunk = not isinstance(error, JobError) and _read_passes(run) != passes
            if not (has_shrunk or isinstance(error, LeaseLostError | PassTooLargeError)):
                raise
            log.warning("%s Training goes on from the checkpoint.", error)
    source = workspace.job.leased_source
    return _fall_back_to_previous(workspace, run, source) if source and not steps else run


def _fall_back_to_previous(workspace: Workspace, run: Run, source: JobSource) -> Run:
    """Discard a run whose queue gave nothing to train on, and return the run before it."""
    account = Journal(run.folder).totals().account
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in account.dropped.items())
    remove_folder(run.folder / "rounds")  # so that the next attempt takes a new snapshot of the queue
    (run.folder / "run.json").unlink()  # and starts from the model that is current by then
    cause = f"every record was dropped ({dropped})" if dropped else "no record is eligible"
    previous = run.find_previous()
    if previous is None:
        raise JobError(f"{source.name}: {cause}, so there is nothing to train on.")
    log.info("%s: %s, so the model of the last run stands.", source.name, cause)
    with closing(workspace.open_queue(source)) as queue:
        if queue.settings.follow:
            queue.publish(queue.global_step(), previous.model)
    return previous


def _read_passes(run: Run) -> bytes:
    file = run.folder / "passes.json"
    return file.read_bytes() if file.exists() else b""
