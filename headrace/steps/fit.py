"""Takes a run's steps and saves its model, in this process or as one of several ranks."""

import logging
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from headrace.errors import JobError
from headrace.job.job import JobSource
from headrace.models.resolve import Model, find_model
from headrace.rounds.journal import Journal
from headrace.rounds.prepare import BuildRound
from headrace.runs.history import history_of
from headrace.runs.run import Run, run_settings
from headrace.shards.accounting import Account
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, to_store_path, write_folder
from headrace.training.launch import launch
from headrace.workspace import Workspace, open_workspace

if TYPE_CHECKING:
    from headrace.training.builder import RunBuilder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    model: StorePath
    steps: int
    rounds: tuple[int, Account] | None
    """For a queue: how many there were, and the account of their records."""


@dataclass(frozen=True)
class RankConfig:
    """What every rank needs besides its copy of the job file."""

    store: str
    overrides: list[str]
    manifest: str
    run: str
    description: dict[str, Any]
    revision: str | None
    settings: str


def fit_run(workspace: Workspace, manifest: StorePath, run: Run, base: Model, build: BuildRound) -> int:
    """Returns the number of steps. Without one, there is no model."""
    job = workspace.job
    ranks, rows = job.execution.devices * job.execution.nodes, job.training.rows_per_step
    if ranks == 1:
        return _fit(workspace, manifest, run, base, build)
    log.info("Starting %d ranks (%s).", ranks, job.execution.parallel)
    if rows % ranks:
        log.warning(
            "train.rows_per_step: %d is no multiple of the %d ranks, so some wait in each step.", rows, ranks
        )
    assignment = RankConfig(
        str(workspace.store.root),
        list(job.overrides),
        str(manifest),
        run.folder.name,
        run.description,
        base.revision,
        digest_value(run_settings(job), job.execution.model_dump()),
    )
    return int(launch(job, asdict(assignment)))


def run_rank(assignment: RankConfig, job_file: str, build: BuildRound) -> int:
    """On each rank. The task that started it guards the store, so a rank that is killed leaves no lease."""
    with open_workspace(job_file, assignment.store, assignment.overrides, 1, guarded=False) as workspace:
        job = workspace.job
        base = find_model(job.model, job.folder, assignment.revision)
        settings = digest_value(run_settings(job), job.execution.model_dump())
        if (settings, base.identity) != (assignment.settings, assignment.description["weights"]):
            raise JobError(f"{job_file} has other settings or another model than the job that began the run.")
        run = Run(workspace.store.root / "runs" / assignment.run, assignment.description)
        return _fit(workspace, to_store_path(assignment.manifest), run, base, build)


def _fit(workspace: Workspace, manifest: StorePath, run: Run, base: Model, build: BuildRound) -> int:
    from headrace.training.builder import (
        RunBuilder,
    )  # pool workers import the steps, and must not pay for torch

    job, source = workspace.job, workspace.job.leased_source
    training = job.training
    if start := run.description["started_from"]:
        log.info("Starting from the model of the run %s.", start)
        base = find_model(str(history_of(workspace).model(start)), job.folder)
        training = training.model_copy(update={"init": "pretrained", "lr": training.peak_lr})
    builder = RunBuilder(workspace, manifest, base, training)
    if source:
        steps = _from_queue(workspace, builder, run, source, build)
    else:
        steps = builder.fit(builder.planned(), run.folder)
    if steps and (learner := builder.finished()):
        run.record(steps)
        with write_folder(run.model) as draft:
            learner.save(draft)
    return steps


def _from_queue(
    workspace: Workspace, builder: "RunBuilder", run: Run, source: JobSource, build: BuildRound
) -> int:
    from headrace.rounds.follower import FollowerFeed
    from headrace.rounds.leader import LeaderFeed

    ranks = builder.setup.ranks
    if not ranks.is_main:
        return builder.fit(FollowerFeed(workspace.job, ranks), run.folder)
    for other in run.abandoned():
        if kept := Journal(other).summary()[1].kept:
            log.warning(
                f"An unfinished run of this job with other settings has used up {kept:,} records, which this "
                f"one will not see. Its checkpoints are in {other}, and its settings in run.json there."
            )
    with closing(workspace.queue(source)) as queue:
        feed = LeaderFeed(workspace, source, queue, run.folder, build, builder.learner.publish, ranks)
        return builder.fit(feed, run.folder)
