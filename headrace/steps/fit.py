"""Trains a run and saves its model, in this process or on several ranks that `torchrun` starts."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

from headrace.errors import JobError
from headrace.evaluation.evaluator import Evaluator
from headrace.evaluation.validation import Validation
from headrace.job.job import Job, JobSource
from headrace.models.resolve import Model, find_model
from headrace.rounds.prepare import BuildRound
from headrace.runs.history import history_of
from headrace.runs.journal import Journal, RoundTotals
from headrace.runs.model_files import save_digests, verify_if_trained
from headrace.runs.run import Run, RunDescription
from headrace.runs.run_settings import run_settings
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, to_store_path, write_folder
from headrace.training.launch import launch
from headrace.workspace import Workspace, open_workspace

if TYPE_CHECKING:
    from headrace.training.builder import RunBuilder
    from headrace.training.feed import Feed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """The result of the `train` task."""

    model: StorePath
    """The model's folder, inside the folder of its run."""
    steps: int
    """The steps that the model has had. With `keep: best`, the run may have taken more."""
    rounds: RoundTotals | None
    """None unless the run trained from a queue, or on replies that it sampled."""


@dataclass(frozen=True)
class RankConfig:
    """What every rank needs besides its copy of the job file. It is sent to the ranks as JSON."""

    store: str
    overrides: list[str]
    manifest: str
    run_id: str
    description: RunDescription
    revision: str | None
    """The hub commit of the base model, so that all ranks load the same one."""
    settings_digest: str
    """Lets a rank check that its copy of the job file agrees with the one that started the run."""


def fit_run(workspace: Workspace, manifest: StorePath, run: Run, base: Model, build_round: BuildRound) -> int:
    """Train the run, save its model, and return the number of steps. After zero steps no model is saved."""
    from headrace.models.lifetime import release_memory  # imports torch

    job = workspace.job
    world_size = job.execution.world_size
    release_memory()  # of the models that preparation or scoring has used
    if world_size == 1:
        return _fit(workspace, manifest, run, base, build_round)
    log.info("Starting %d ranks (%s).", world_size, job.execution.parallel)
    if job.training.rows_per_step % world_size:
        log.warning(
            f"train.rows_per_step: {job.training.rows_per_step} is not divisible by the {world_size} ranks, "
            f"so some ranks idle in every step. Use a multiple of {world_size}."
        )
    config = RankConfig(
        store=str(workspace.store.root),
        overrides=list(job.overrides),
        manifest=str(manifest),
        run_id=run.folder.name,
        description=run.description,
        revision=base.revision,
        settings_digest=_digest_settings(job),
    )
    return int(launch(job, {"train": asdict(config)}))


def run_rank(config: RankConfig, job_file: str, build_round: BuildRound) -> int:
    """Do one rank's part of `fit_run`, and return the number of steps.

    The task that started the ranks already guards the store against garbage collection. A rank takes no guard
    of its own, so one that is killed leaves no lease behind.
    """
    with open_workspace(job_file, config.store, config.overrides, 1, protect_from_gc=False) as workspace:
        job = workspace.job
        base = job.find_model(job.model, config.revision)
        if (_digest_settings(job), base.identity) != (config.settings_digest, config.description["weights"]):
            raise JobError(f"{job_file} has other settings or another model than the job that began the run.")
        run = Run(workspace.store.root / "runs" / config.run_id, config.description)
        return _fit(workspace, to_store_path(config.manifest), run, base, build_round)


def _digest_settings(job: Job) -> str:
    """Hash the settings on which all ranks must agree."""
    return digest_value(run_settings(job), job.execution.model_dump())


def _fit(workspace: Workspace, manifest: StorePath, run: Run, base: Model, build_round: BuildRound) -> int:
    """Run the training loop in this process, and return the number of steps. Rank 0 saves the model."""
    # Imported late, so that importing this module, as preparation does, does not load torch.
    from headrace.rounds.sampling import SamplingFeed
    from headrace.training.builder import RunBuilder
    from headrace.training.step import explain_out_of_memory

    job = workspace.job
    training = job.training.model_copy(
        update={"precision": run.description.get("precision", job.training.precision)}
    )
    if started_from := run.description["started_from"]:
        log.info("Starting from the model of the run %s.", started_from)
        base = find_model(str(history_of(workspace).model(started_from)), job.folder)
        training = training.model_copy(update={"init": "pretrained", "lr": training.peak_lr})
    verify_if_trained(base)
    builder = RunBuilder(workspace, manifest, base, training)
    # A rank of a sweep's variant knows of the validation split only by the manifest.
    validation = Validation(workspace, manifest, run) if builder.setup.manifest.validation else None
    evaluator = Evaluator(workspace, builder, validation.manifest if validation else manifest, validation)
    fit = partial(builder.fit, folder=run.folder, evaluate=evaluator.evaluate)
    with explain_out_of_memory("The model, with what training adds to it,"):
        if source := job.leased_source:
            steps = _fit_from_queue(workspace, builder, run, source, build_round, fit)
        else:
            steps = fit(
                SamplingFeed(workspace, builder, run.folder) if job.sampling else builder.manifest_feed()
            )
    if not steps:
        return 0
    learner = builder.learner_to_save()  # a collective under FSDP, so every rank calls it
    if learner:
        run.write_run_file(steps)
        with write_folder(run.model) as temp_folder:
            learner.save(temp_folder)
            save_digests(temp_folder)
    return steps


def _fit_from_queue(
    workspace: Workspace,
    builder: "RunBuilder",
    run: Run,
    source: JobSource,
    build_round: BuildRound,
    fit: Callable[["Feed"], int],
) -> int:
    """Train on rounds from the source's queue, and return the number of steps. Only rank 0 connects."""
    from headrace.rounds.follower import FollowerFeed
    from headrace.rounds.leader import LeaderFeed

    ranks = builder.setup.ranks
    if not ranks.is_main:
        return fit(FollowerFeed(workspace.job, ranks, builder.learner.prepare_round))
    for abandoned in run.find_abandoned():
        if consumed := Journal(abandoned).totals().account.kept:
            log.warning(
                f"An unfinished run of this job with other settings has used up {consumed:,} records, which "
                f"this one will not see. Its checkpoints are in {abandoned}, and its settings in run.json "
                "there."
            )
    with closing(workspace.open_queue(source)) as queue:
        feed = LeaderFeed(workspace, source, queue, run.folder, build_round, builder.learner, ranks)
        return fit(feed)
