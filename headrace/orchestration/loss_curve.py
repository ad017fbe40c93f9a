"""Shows the loss curve while a run trains, as one artifact on the page of the top flow run."""

import base64
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

from headrace.orchestration.artifacts import artifact_key, warn_on_error
from headrace.orchestration.flow_runs import find_top_run
from headrace.reports.page import plot_run_curves
from headrace.reports.results import TrainResult
from headrace.runs.run import Run
from headrace.scores import RunMetrics
from headrace.store.paths import StorePath, to_store_path
from headrace.workspace import Workspace

_MIN_SECONDS = 2
_MAX_SECONDS = 60


class LossCurve:
    """The artifact `NAME-loss`. It is created with the first step, and then updated."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._artifact: UUID | None = None

    @contextmanager
    def follow(self, run: Run) -> Iterator[None]:
        """Draw the curve from a thread until the block ends, at intervals that grow with the run's age."""
        store, has_ended, start = self._workspace.store, threading.Event(), time.monotonic()
        folder = store.local / "runs" / run.id  # an object store gets the metrics only with each checkpoint

        def redraw() -> None:
            size = 0
            while not has_ended.wait(min(_MIN_SECONDS + (time.monotonic() - start) / 20, _MAX_SECONDS)):
                with suppress(Exception):  # there is no step yet, or the server is away
                    if (new_size := (folder / "metrics.jsonl").stat().st_size) != size:
                        self._draw(folder, RunMetrics(before={}, after={}), 0)
                        size = new_size

        thread = threading.Thread(target=copy_context().run, args=(redraw,), daemon=True)
        if not run.model.exists():
            thread.start()
        try:
            yield
        finally:
            has_ended.set()
            if thread.is_alive():
                thread.join()

    def finish(self, result: TrainResult) -> None:
        """Draw the whole curve, with the held-out loss before and after."""
        with warn_on_error():
            self._draw(to_store_path(result["model"]).parent, result["metrics"], result["steps"])

    def _draw(self, folder: StorePath, metrics: RunMetrics, steps: int) -> None:
        svg = plot_run_curves(folder, metrics, steps)["loss"]
        data = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        with get_client(sync_client=True) as client:
            if self._artifact:
                client.update_artifact(self._artifact, ArtifactUpdate(data=data))
                return
            key, top = artifact_key(self._workspace, "loss"), find_top_run()
            artifact = ArtifactCreate(
                key=key, type="image", description="The training loss", data=data, flow_run_id=top
            )
            self._artifact = client.create_artifact(artifact).id
