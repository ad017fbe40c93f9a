"""The Prefect flows. Their parameters are plain values, so that a deployment or the UI can give them."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow

from headrace import tasks
from headrace.flows import order
from headrace.flows.logs import send_logs_to_prefect
from headrace.flows.reports import Report
from headrace.workspace import open_workspace

__all__ = ["evaluate", "pipeline", "prepare", "train"]


@flow(name="headrace-prepare", persist_result=False)
def prepare(
    job: str, store: str | None = None, overrides: Sequence[str] = (), workers: int | None = None
) -> Report:
    """Builds the job's shards and publishes their manifest."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides, workers) as workspace:
        return order.prepare(tasks, workspace)


@flow(name="headrace-train", persist_result=False)
def train(job: str, manifest: str, store: str | None = None, overrides: Sequence[str] = ()) -> Report:
    """Scores the starting model, trains it on a manifest, and scores the result."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides) as workspace:
        return order.train(tasks, workspace, Path(manifest))


@flow(name="headrace-pipeline", persist_result=False)
def pipeline(
    job: str, store: str | None = None, overrides: Sequence[str] = (), workers: int | None = None
) -> Report:
    """Runs `prepare`, and then `train` on its manifest."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides) as workspace:
        return order.pipeline(
            workspace,
            lambda: prepare(job, store, overrides, workers),
            lambda manifest: train(job, str(manifest), store, overrides),
        )


@flow(name="headrace-evaluate", persist_result=False)
def evaluate(
    job: str,
    model: str | None = None,
    store: str | None = None,
    overrides: Sequence[str] = (),
    workers: int | None = None,
) -> Report:
    """Scores a model on the job's held-out data. The default is the job's own starting model."""
    send_logs_to_prefect()
    with open_workspace(job, store, overrides, workers) as workspace:
        return order.evaluate(tasks, workspace, model)
