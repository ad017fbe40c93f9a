"""Training: replay -> evaluate -> suspects -> train -> evaluate -> promote -> export."""

import logging
from contextlib import AbstractContextManager, nullcontext

from headrace.erasure.replaced import remove_replaced
from headrace.errors import DamagedFileError, JobError
from headrace.evaluation.preflight import check_current_model, check_gate_can_decide
from headrace.evaluation.validation import Validation
from headrace.flows.export import check_exports, export_job
from headrace.flows.night import SkippedNight, plan_night
from headrace.flows.prepare import build_round
from headrace.flows.suspects import watch_new_records
from headrace.manifest import find_prepared
from headrace.models.quantization import check_quantization
from headrace.parallel.time_limit import limit_time
from headrace.reports.history_page import refresh_history_page
from headrace.reports.page import write_page
from headrace.reports.results import TrainResult, save_train_result, train_result
from headrace.runs.alarms import find_warnings
from headrace.runs.defaults import save_defaults
from headrace.runs.erasures import check_is_clean
from headrace.runs.expectations import check_expectations
from headrace.runs.history import history_of
from headrace.runs.precision import keep_precision
from headrace.runs.run import Run
from headrace.runs.run_record import RunRecord
from headrace.runs.suspects import save_suspects
from headrace.runs.unfinished import UnfinishedRun
from headrace.scores import Metrics, RunMetrics
from headrace.steps.fit import TrainedModel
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

    def alarm(self, message: str) -> None:
        """Tell of new data that surprises the current model, before it is trained on."""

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
        result = _train_and_judge(
            workspace, find_prepared(manifest), may_promote, watcher or TrainingWatcher()
        )
        result["exports"] = export_job(workspace)
    save_train_result(history_of(workspace), result)
    return result


def _train_and_judge(
    workspace: Workspace, manifest: StorePath, may_promote: bool, watcher: TrainingWatcher
) -> TrainResult:
    """Do the night's run. All scoring is on the preparation's `manifest`, whatever part of it is trained."""
    workspace.job.check_references()
    save_defaults(workspace)
    check_expectations(workspace, manifest)
    night = plan_night(workspace, manifest)
    if isinstance(night, SkippedNight):
        return _restate(workspace, manifest, night)
    history, run = history_of(workspace), night.run
    check_current_model(workspace, manifest, run.id)
    if not run.model.exists():
        check_is_clean(workspace.store, run.description.get("base_run"), "model")
        check_is_clean(workspace.store, run.description.get("reference_run"), "train.reference")
        check_quantization(UnfinishedRun(workspace).base_model(), workspace.job.training)
        check_exports(workspace, manifest)
    workspace, run = keep_precision(workspace, run)
    if workspace.job.needs_validation and not run.model.exists():
        Validation(workspace, manifest, run).check_can_choose()

    earlier, unfinished = history.decisions(), UnfinishedRun(workspace).run_id()
    before = _evaluate_start(workspace, manifest, run.description["started_from"])
    suspects = (
        None if history.record(run.id) and run.model.exists() else watch_new_records(workspace, manifest)
    )
    if suspects and suspects.alarm and run.id != unfinished:
        watcher.alarm(suspects.alarm)
    with watcher.watch(run):
        trained = train(workspace, night.manifest, run, build_round)
    if suspects:
        save_suspects(run.folder, suspects)
    after = evaluate(workspace, manifest, str(trained.model))
    metrics = RunMetrics(before=before, after=after)
    record = promote(workspace, manifest, trained, metrics, may_promote)

    remove_replaced(history)

    # A run that was killed between its decision and its end has not told of it.
    is_news = (record.run, record.time) not in earlier or record.run == unfinished
    result = train_result(workspace, night.manifest, trained, metrics, record, is_news=is_news)
    result["report"] = _write_report(workspace, record, result)
    result["history"] = refresh_history_page(history, workspace.job.name)
    if is_news:
        watcher.announce(result)
    UnfinishedRun(workspace).clear()  # only now may the job move on to newer data
    return result


def _restate(workspace: Workspace, manifest: StorePath, night: SkippedNight) -> TrainResult:
    """Return the result of the current model's run, without scoring anything."""
    history = history_of(workspace)
    record, model = history.record(night.run), history.model(night.run)
    if record is None:
        raise DamagedFileError(
            f"{history.folder / 'runs'} lacks the record of the current model. Restore it from a copy, or "
            "train another model with `--set train.min_new=null --set train.full_every=1`."
        )
    remove_replaced(history)
    trained = TrainedModel(model, record.steps, None)
    result = train_result(workspace, manifest, trained, record.metrics, record, is_news=False)
    report = model.with_name("report.html")
    result["skipped"], result["warnings"] = night.reason, find_warnings(history, manifest)
    result["report"] = str(report) if report.exists() else None
    result["history"] = refresh_history_page(history, workspace.job.name)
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
