"""The whole pipeline: prepare -> train."""

import logging
from collections.abc import Callable

from headrace.errors import JobError
from headrace.flows.prepare import prepare_job
from headrace.flows.train import train_job
from headrace.manifest import examples_path, find_prepared
from headrace.parallel.time_limit import limit_time
from headrace.reports.results import PrepareResult, RunResult, TrainResult, prepare_result
from headrace.runs.erasures import is_erased
from headrace.runs.expectations import check_expectations
from headrace.runs.history import history_of
from headrace.runs.unfinished import UnfinishedRun
from headrace.steps.select import PreparedData
from headrace.store.paths import StorePath, to_store_path
from headrace.tasks.recheck import recheck
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

Prepare = Callable[[Workspace], PrepareResult]
Train = Callable[[Workspace, StorePath], TrainResult]


def run_job(workspace: Workspace, train: Train = train_job) -> RunResult:
    """Call `run_phases` in this process, or raise `BusyError` if another run of the job is at work."""
    with history_of(workspace).lock_job(workspace.job.name):
        return run_phases(workspace, prepare_job, train)


def run_phases(workspace: Workspace, prepare: Prepare, train: Train) -> RunResult:
    """Prepare the job's data and train on it. If the job has an unfinished run, finish that instead.

    The caller holds the job's lock. The Prefect pipeline passes functions that run the phases as subflows.
    """
    with limit_time(workspace.job.time_limit):
        if manifest := _find_unfinished(workspace):
            log.info("This job has an unfinished run. It is finished first, on the data that it began with.")
            recheck(workspace, manifest, needs_sources=True)
            prepared = prepare_result(PreparedData(find_prepared(manifest)))
        else:
            prepared = prepare(workspace)
        workspace.pool.close()  # training needs the memory of the workers
        return {**prepared, **train(workspace, to_store_path(prepared["manifest"]))}


def _find_unfinished(workspace: Workspace) -> StorePath | None:
    """Return the manifest of the job's unfinished run, unless it breaks an `expect` that was set since."""
    unfinished = UnfinishedRun(workspace)
    manifest = unfinished.manifest()
    if manifest and is_erased(history_of(workspace), manifest, unfinished.run_id()):
        unfinished.clear()  # an erasure was cut short before it got this far
        return None
    if manifest and workspace.job.scorers and not examples_path(manifest).exists():
        log.info(
            "The job has new scorers, so it is prepared anew. Its run continues if its data is unchanged."
        )
        unfinished.clear()
        return None
    try:
        if manifest:
            check_expectations(workspace, manifest)
    except JobError as error:
        log.warning("The unfinished run is given up, and the data is prepared anew. %s", error)
        unfinished.clear()
        return None
    return manifest
