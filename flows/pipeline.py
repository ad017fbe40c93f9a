"""The Prefect flows. Their parameters are plain values, so that a deployment or the UI can set them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Cancelled
from pydantic import Field

from headrace.errors import JobError
from headrace.flows.evaluate import choose_model, evaluate_job
from headrace.flows.prepare import prepare_job
from headrace.flows.run import run_job
from headrace.flows.sweep import open_variant, sweep_job, try_variant
from headrace.flows.train import train_job
from headrace.job.file import load_job
from headrace.job.variants import expand_variants
from headrace.orchestration.artifacts import publish_preparation, publish_sweep, publish_training
from headrace.orchestration.crashes import check_crash_loop
from headrace.orchestration.logs import send_logs_to_prefect
from headrace.orchestration.notifications import notify, notify_on_failure
from headrace.orchestration.ray import PrefectRayCluster
from headrace.orchestration.remote_training import TrainingCancelled, run_training_deployment
from headrace.reports.results import (
    EvaluateResult,
    PrepareResult,
    SweepResult,
    TrainResult,
    TrialResult,
    load_train_result,
)
from headrace.runs.history import history_of
from headrace.store.paths import StorePath, to_store_path
from headrace.workspace import Workspace, open_workspace

__all__ = ["evaluate", "pipeline", "prepare", "sweep", "train"]

JobFile = Annotated[
    str, Field(title="Job file", description="The path of the job's YAML file, on the worker.")
]
StoreFolder = Annotated[
    str | None, Field(title="Store", description="A folder or URL. Default: .headrace beside the job file.")
]
Overrides = Annotated[
    Sequence[str],
    Field(
        title="Overrides", description="Keys to change for this run, such as train.lr=1e-4. Never a password."
    ),
]
Workers = Annotated[
    int | None, Field(title="Workers", description="Processes for preparation. Default: one a core.")
]
Promote = Annotated[
    bool, Field(title="Promote", description="If off, the model is trained and scored, but not made current.")
]


def _run_name(prefix: str) -> Callable[[], str]:
    """Return a function that names a flow run after its job and its start time."""

    def name() -> str:
        parameters = flow_run.parameters
        job = Path(parameters["job"]).stem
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
        result = prepare_job(workspace)
        publish_preparation(workspace, result)
        return result


@flow(name="headrace-train", flow_run_name=_run_name("train "), persist_result=False)
def train(
    job: JobFile,
    manifest: Annotated[str, Field(title="Manifest", description="The path that a preparation reported.")],
    store: StoreFolder = None,
    overrides: Overrides = (),
    promote: Promote = True,
) -> TrainResult:
    """Train on a manifest, score the model, and promote it if it passes the gate."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides) as workspace:
        history = history_of(workspace)
        earlier = history.decisions()
        result = train_job(workspace, to_store_path(manifest), may_promote=promote)
        publish_training(workspace, result)
        if promote and history.decisions() - earlier:  # each decision is announced only once
            if not result["promoted"]:
                message = "\n".join([result["verdict"], *result["warnings"]])
                notify(workspace.job, "the new model is not promoted", message)
            elif result["warnings"]:
                notify(
                    workspace.job, "the new model is promoted, on unusual data", "\n".join(result["warnings"])
                )
        return result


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
) -> Any:
    """Prepare the job's data, and then train on it."""
    send_logs_to_prefect()

    def prepare_subflow(_: Workspace) -> PrepareResult:
        return prepare(job, store, overrides, workers)

    def train_subflow(workspace: Workspace, manifest: StorePath) -> TrainResult:
        if train_deployment is None:
            return train(job, str(manifest), store, overrides, promote)
        parameters: dict[str, Any] = {
            "job": job,
            "manifest": str(manifest),
            "store": store,
            "overrides": list(overrides),
        }
        # A deployment that release 0.1.0 made refuses a parameter that it does not know.
        run_training_deployment(train_deployment, parameters if promote else parameters | {"promote": False})
        return load_train_result(history_of(workspace))

    with open_workspace(job, store, overrides) as workspace, notify_on_failure(workspace.job):
        check_crash_loop()
        try:
            return run_job(workspace, prepare_subflow, train_subflow)
        except TrainingCancelled as cancelled:
            return Cancelled(message=str(cancelled))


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
