"""The Prefect flows. Their parameters are plain values, so that a deployment or the UI can give them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from prefect import flow
from prefect.runtime import flow_run
from prefect.states import Cancelled
from pydantic import Field

from headrace import tasks
from headrace.errors import JobError
from headrace.flows import order
from headrace.job.file import load_job
from headrace.orchestration import artifacts, notifications, remote_training
from headrace.orchestration.logs import send_logs_to_prefect
from headrace.orchestration.ray import PrefectRayCluster
from headrace.reports.results import Report
from headrace.store.paths import StorePath, to_store_path
from headrace.workspace import Workspace, open_workspace

__all__ = ["evaluate", "pipeline", "prepare", "train"]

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


def _named(verb: str) -> Callable[[], str]:
    def name() -> str:
        parameters = flow_run.parameters
        job = Path(parameters["job"]).stem
        with suppress(JobError):  # the flow itself reports that
            job = load_job(parameters["job"], parameters.get("overrides") or ()).name
        return f"{verb}{job} {datetime.now():%Y-%m-%d %H:%M}"

    return name


@flow(name="headrace-prepare", flow_run_name=_named("prepare "), persist_result=False)
def prepare(
    job: JobFile, store: StoreFolder = None, overrides: Overrides = (), workers: Workers = None
) -> Report:
    """Builds the job's shards and publishes their manifest."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides, workers, PrefectRayCluster) as workspace:
        report = order.prepare(tasks, workspace)
        artifacts.publish_preparation(workspace, report)
        return report


@flow(name="headrace-train", flow_run_name=_named("train "), persist_result=False)
def train(
    job: JobFile,
    manifest: Annotated[str, Field(title="Manifest", description="The path that a preparation reported.")],
    store: StoreFolder = None,
    overrides: Overrides = (),
) -> Report:
    """Trains on a manifest, scores the result, and promotes it if it passes the gate."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides) as workspace:
        known = {(each.run, each.judged) for each in workspace.history.runs()}
        report = order.train(tasks, workspace, to_store_path(manifest))
        artifacts.publish_training(workspace, report)
        if not report["promoted"] and any((e.run, e.judged) not in known for e in workspace.history.runs()):
            notifications.notify(workspace.job, "the new model is not promoted", report["verdict"])
        return report


@flow(name="headrace-pipeline", flow_run_name=_named(""), persist_result=False)
def pipeline(
    job: JobFile,
    store: StoreFolder = None,
    overrides: Overrides = (),
    workers: Workers = None,
    train_deployment: Annotated[
        str | None,
        Field(title="Training deployment", description="As FLOW/NAME. Without it, this run trains."),
    ] = None,
) -> Any:
    """Prepares the job's data, and then trains on it."""
    send_logs_to_prefect()

    def trained(workspace: Workspace, manifest: StorePath) -> Report:
        if train_deployment is None:
            return train(job, str(manifest), store, overrides)
        parameters = {"job": job, "manifest": str(manifest), "store": store, "overrides": list(overrides)}
        remote_training.run_training_deployment(train_deployment, parameters)
        return order.last_report(workspace)

    with open_workspace(job, store, overrides) as workspace, notifications.notify_on_failure(workspace.job):
        remote_training.check_crash_loop()
        try:
            return order.pipeline(
                workspace, lambda: prepare(job, store, overrides, workers), lambda m: trained(workspace, m)
            )
        except remote_training.TrainingCancelled as cancelled:
            return Cancelled(message=str(cancelled))


@flow(name="headrace-evaluate", flow_run_name=_named("evaluate "), persist_result=False)
def evaluate(
    job: JobFile,
    model: Annotated[
        str | None, Field(title="Model", description="A folder or hub name. Default: the job's.")
    ] = None,
    store: StoreFolder = None,
    overrides: Overrides = (),
    workers: Workers = None,
) -> Report:
    """Scores a model on the job's held-out data."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides, workers, PrefectRayCluster) as workspace:
        return order.evaluate(tasks, workspace, model)
