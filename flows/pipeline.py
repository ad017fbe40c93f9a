"""The Prefect flows. Their parameters are plain values, so that a deployment or the UI can set them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, cast

from prefect import flow
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled
from pydantic import Field

from headrace.errors import BusyError, JobError
from headrace.flows.evaluate import choose_model, evaluate_job
from headrace.flows.export import export_job
from headrace.flows.parameters import (
    CarriedFiles,
    FallbackBlock,
    JobFile,
    Overrides,
    Promote,
    StoreFolder,
    Workers,
)
from headrace.flows.prepare import prepare_job
from headrace.flows.run import run_phases
from headrace.flows.sweep import open_variant, sweep_job, try_variant
from headrace.flows.train import TrainingWatcher, train_job
from headrace.job.carried import find_job_file
from headrace.job.file import load_job
from headrace.job.variants import expand_variants
from headrace.orchestration.artifacts import publish_preparation, publish_sweep, publish_verdict
from headrace.orchestration.crashes import check_crash_loop, succeed_crashed_run
from headrace.orchestration.flow_runs import is_deployed
from headrace.orchestration.logs import send_logs_to_prefect
from headrace.orchestration.loss_curve import LossCurve
from headrace.orchestration.night_log import NightLog
from headrace.orchestration.notifications import Announcer
from headrace.orchestration.outcomes import complete, end_exports, skip
from headrace.orchestration.ray import PrefectRayCluster
from headrace.orchestration.remote_training import TrainingCancelled, train_remotely
from headrace.reports.results import (
    EvaluateResult,
    ExportResult,
    PrepareResult,
    SweepResult,
    TrainResult,
    TrialResult,
)
from headrace.runs.history import history_of
from headrace.runs.run import Run
from headrace.settings.operation import Notify
from headrace.store.paths import StorePath, hold_lock, to_store_path
from headrace.workspace import Workspace, open_workspace

__all__ = ["evaluate", "export", "pipeline", "prepare", "sweep", "train"]


def _run_name(prefix: str) -> Callable[[], str]:
    """Return a function that names a flow run after its job and its start time."""

    def name() -> str:
        parameters = flow_run.parameters
        job = deployment.name or Path(parameters["job"]).stem
        with suppress(JobError):  # the flow itself reports a bad job file
            job = load_job(parameters["job"], parameters.get("overrides") or ()).name
        return f"{prefix}{job} {datetime.now():%Y-%m-%d %H:%M}"

    return name


@flow(name="headrace-prepare", flow_run_name=_run_name("prepare "), persist_result=False)
def prepare(
    job: JobFile, store: StoreFolder = None, overrides: Overrides = (), workers: Workers = None
) -> PrepareResult:
    """Build the job's shards and publish their manifest."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides, workers, PrefectRayCluster) as workspace:
        last = history_of(workspace).preparation()
        result = prepare_job(workspace)
        publish_preparation(workspace, result)
        if result["warnings"] and not (last and last.manifest == to_store_path(result["manifest"]).stem):
            Announcer.for_job(workspace.job).emit("data-alarm", "\n".join(result["warnings"]))
        return result


class _PrefectWatcher(TrainingWatcher):
    """Shows the loss curve and the verdict, and announces the latter."""

    def __init__(self, workspace: Workspace, *, sends: bool) -> None:
        self._workspace = workspace
        self._sends = sends
        self._curve = LossCurve(workspace)

    def watch(self, run: Run) -> AbstractContextManager[object]:
        return self._curve.follow(run)

    def alarm(self, message: str) -> None:
        Announcer.for_job(self._workspace.job).emit("data-alarm", message)

    def announce(self, result: TrainResult) -> None:
        self._curve.finish(result)
        publish_verdict(self._workspace, result)
        Announcer.for_job(self._workspace.job).announce_decision(result, sends=self._sends)


@flow(name="headrace-train", flow_run_name=_run_name("train "), persist_result=False)
def train(
    job: JobFile,
    manifest: Annotated[str, Field(title="Manifest", description="The path that a preparation reported.")],
    store: StoreFolder = None,
    overrides: Overrides = (),
    promote: Promote = True,
    files: CarriedFiles = None,
) -> TrainResult:
    """Train on a manifest, score the model, promote it if the gate passes it, and export what is current."""
    send_logs_to_prefect()
    with open_workspace(find_job_file(job, store, files), store, overrides) as workspace:
        # Training on another worker can outlive a pipeline that has crashed. The next one waits for it.
        with hold_lock(history_of(workspace).folder / "training.lock") if is_deployed() else nullcontext():
            watcher = _PrefectWatcher(workspace, sends=promote)
            result = train_job(workspace, to_store_path(manifest), may_promote=promote, watcher=watcher)
        Announcer.for_job(workspace.job).announce_exports(result["exports"])
    return cast(TrainResult, complete(result))


@flow(name="headrace-pipeline", flow_run_name=_run_name(""), persist_result=False)
def pipeline(
    job: JobFile,
    store: StoreFolder = None,
    overrides: Overrides = (),
    workers: Workers = None,
    train_deployment: Annotated[
        str | None,
        Field(title="Training deployment", description="As FLOW/NAME. Without it, this run trains."),
    ] = None,
    promote: Promote = True,
    files: CarriedFiles = None,
    notify: FallbackBlock = None,
) -> Any:
    """Prepare the job's data, and then train on it."""
    send_logs_to_prefect()
    announcer = Announcer(deployment.name or Path(job).stem, Notify(block=notify) if notify else None)
    with announcer.announce_failure(), ExitStack() as stack:
        job_file = find_job_file(job, store, files)
        announcer.follow(load_job(job_file, overrides))
        workspace = stack.enter_context(open_workspace(job_file, store, overrides))
        history, night = history_of(workspace), NightLog(workspace)
        try:
            stack.enter_context(history.lock_job(workspace.job.name))
        except BusyError:
            if not is_deployed():
                raise
            return skip(announcer)
        stack.enter_context(succeed_crashed_run(history))
        check_crash_loop()

        def prepare_subflow(_: Workspace) -> PrepareResult:
            return prepare(job_file, store, overrides, workers)

        def train_subflow(_: Workspace, manifest: StorePath) -> TrainResult:
            night.tell_data(manifest)
            if train_deployment is None:
                return train(job_file, str(manifest), store, overrides, promote)
            return train_remotely(workspace, train_deployment, job, manifest, promote=promote, files=files)

        try:
            result = run_phases(workspace, prepare_subflow, train_subflow)
        except TrainingCancelled as cancelled:
            return Cancelled(message=str(cancelled))
        night.tell_result(result)
    return complete(result)


@flow(name="headrace-export", flow_run_name=_run_name("export "), persist_result=False)
def export(
    job: JobFile,
    store: StoreFolder = None,
    overrides: Overrides = (),
    repeat: Annotated[
        bool, Field(title="Repeat", description="If off, only the exports that are behind are run.")
    ] = True,
) -> ExportResult:
    """Deliver the job's current model. An export that fails has an `error` in the result."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides) as workspace:
        result: ExportResult = {"exports": export_job(workspace, repeat=repeat)}
        Announcer.for_job(workspace.job).announce_exports(result["exports"])
    return cast(ExportResult, end_exports(result))


@flow(name="headrace-evaluate", flow_run_name=_run_name("evaluate "), persist_result=False)
def evaluate(
    job: JobFile,
    model: Annotated[
        str | None,
        Field(
            title="Model", description="A folder, hub name, checkpoint or server's URL. Default: the job's."
        ),
    ] = None,
    store: StoreFolder = None,
    overrides: Overrides = (),
    workers: Workers = None,
    model_name: Annotated[
        str | None, Field(title="Model name", description="On a server. Default: the only one that it lists.")
    ] = None,
    api_key: Annotated[
        str | None, Field(title="API key", description="As env://VARIABLE or secret://BLOCK. Never the key.")
    ] = None,
    timeout: Annotated[
        float | None, Field(title="Timeout", description="The seconds to wait for a server's reply.", gt=0)
    ] = None,
    no_cache: Annotated[
        bool, Field(title="No cache", description="Ask the server for every reply again.")
    ] = False,
) -> EvaluateResult:
    """Score a model on the job's held-out data."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides, workers, PrefectRayCluster) as workspace:
        return evaluate_job(
            workspace, choose_model(workspace.job, model, model_name, api_key, timeout, no_cache)
        )


@flow(name="headrace-sweep", flow_run_name=_run_name("sweep "), persist_result=False)
def sweep(
    job: JobFile,
    store: StoreFolder = None,
    overrides: Annotated[
        Sequence[str],
        Field(title="Overrides", description="Keys with their values, such as train.lr=1e-5,1e-4."),
    ] = (),
    workers: Workers = None,
) -> SweepResult:
    """Train a variant for each combination of values, and rank them on the validation split."""
    send_logs_to_prefect()
    variants = expand_variants(overrides)
    names = {tuple(variant.overrides): " ".join(variant.varied) for variant in variants}

    def variant_subflow(workspace: Workspace, manifest: StorePath) -> TrialResult:
        named = _variant.with_options(flow_run_name=lambda: names[workspace.job.overrides])
        return named(job, str(manifest), store, list(workspace.job.overrides))

    with open_workspace(job, store, variants[0].overrides, workers, PrefectRayCluster) as workspace:
        result = sweep_job(workspace, variants, variant_subflow)
        publish_sweep(workspace, result)
        return result


@flow(name="headrace-variant", persist_result=False)
def _variant(job: JobFile, manifest: str, store: StoreFolder, overrides: Overrides) -> TrialResult:
    """Train one variant of a sweep, and score it on the validation split."""
    with open_workspace(job, store, overrides) as workspace:
        return try_variant(open_variant(workspace, overrides), to_store_path(manifest))
