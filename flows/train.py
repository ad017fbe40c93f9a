"""Training: evaluate -> train -> evaluate -> promote -> export."""

import logging
from contextlib import AbstractContextManager, nullcontext

from headrace.errors import JobError
from headrace.evaluation.preflight import check_current_model, check_gate_can_decide
from headrace.evaluation.validation import Validation
from headrace.flows.export import check_exports, export_job
from headrace.flows.prepare import build_round
from headrace.models.quantization import check_quantization
from headrace.parallel.time_limit import limit_time
from headrace.reports.history_page import refresh_history_page
from headrace.reports.page import write_page
from headrace.reports.results import TrainResult, save_train_result, train_result
from headrace.runs.defaults import save_defaults
from headrace.runs.expectations import check_expectations
from headrace.runs.history import RunRecord, history_of
from headrace.runs.identify import find_run
from headrace.runs.precision import keep_precision
from headrace.runs.run import Run
from headrace.runs.unfinished import UnfinishedRun
from headrace.scores import Metrics, RunMetrics
from headrace.store.paths import StorePath
from headrace.tasks.evaluate import evaluate
from headrace.tasks.promote import promote
from headrace.tasks.train import train
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class TrainingWatcher:
    """Is told how training goes. This one does nothing: the Prefect flow passes a subclass."""

    def watch(self, run: Run) -> AbstractContextManager[object]:
        """Return the context that the run trains in."""
        return nullcontext()

    def announce(self, result: TrainResult) -> None:
        """Tell of a new decision on a model. Its exports are still to come."""


def train_job(
    workspace: Workspace,
    manifest: StorePath,
    *,
    may_promote: bool = True,
    watcher: TrainingWatcher | None = None,
) -> TrainResult:
    """Train on a manifest, score the model, promote it if the gate passes it, and export what is current."""
    with limit_time(workspace.job.time_limit):
        result = _train_and_judge(workspace, manifest, may_promote, watcher or TrainingWatcher())
        result["exports"] = export_job(workspace)
    save_train_result(history_of(workspace), result)
    return result


def _train_and_judge(
    workspace: Workspace, manifest: StorePath, may_promote: bool, watcher: TrainingWatcher
) -> TrainResult:
    workspace.job.check_references()
    save_defaults(workspace)
    check_expectations(workspace, manifest)
    history, run = history_of(workspace), find_run(workspace, manifest)
    check_current_model(workspace, manifest, run.id)
    if not run.model.exists():
        check_quantization(UnfinishedRun(workspace).base_model(), workspace.job.training)
        check_exports(workspace, manifest)
    workspace, run = keep_precision(workspace, run)
    if workspace.job.needs_validation and not run.model.exists():
        Validation(workspace, manifest, run).check_can_choose()

    earlier, unfinished = history.decisions(), UnfinishedRun(workspace).run_id()
    before = _evaluate_start(workspace, manifest, run.description["started_from"])
    with watcher.watch(run):
        trained = train(workspace, manifest, run, build_round)
    after = evaluate(workspace, manifest, str(trained.model))
    metrics = RunMetrics(before=before, after=after)
    record = promote(workspace, manifest, trained, metrics, may_promote)

    # A run that was killed between its decision and its end has not told of it.
    is_news = (record.run, record.time) not in earlier or record.run == unfinished
    result = train_result(history, trained, metrics, record, is_news=is_news)
    result["report"] = _write_report(workspace, record, result)
    result["history"] = refresh_history_page(history, workspace.job.name)
    if is_news:
        watcher.announce(result)
    UnfinishedRun(workspace).clear()  # only now may the job move on to newer data
    return result


def _evaluate_start(workspace: Workspace, manifest: StorePath, start: str | None) -> Metrics:
    """Score the model that the run starts from, and fail before training if the gate could not decide."""
    model = history_of(workspace).model(start) if start else None
    if model and not model.exists():  # the run has finished before, and `gc` has freed its starting point
        return {}
    metrics = evaluate(workspace, manifest, str(model) if model else None)
    try:
        check_gate_can_decide(workspace, manifest, metrics)
    except JobError:
        UnfinishedRun(workspace).clear()  # the cure may be newer data
        raise
    return metrics


def _write_report(workspace: Workspace, record: RunRecord, result: TrainResult) -> str | None:
    """Write the HTML report, or warn. Failing here would leave the run unfinished, and block new data."""
    try:
        return str(write_page(workspace, record, result))
    except Exception as error:
        log.warning("The run's report was not written: %r", error)
        return None
