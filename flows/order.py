"""The order of the steps, written once. `steps` is `headrace.tasks` in a flow, else `headrace.steps`."""

import json
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from threading import BoundedSemaphore, Thread
from typing import Any, TypeVar

from headrace import steps as plain
from headrace.errors import CorruptFileError, JobError
from headrace.manifest import manifest_path
from headrace.reports.page import write_page
from headrace.reports.results import Report, preparation_report, training_report
from headrace.runs.history import Preparation, RunRecord
from headrace.runs.settings_diff import snapshot_settings
from headrace.steps.select import PreparedData
from headrace.store.paths import StorePath, hold_lock, to_store_path, write_file
from headrace.workspace import Workspace

T = TypeVar("T")

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
_LAST_REPORT = "report.json"


def build(steps: Any, workspace: Workspace, max_parts: int | None = None) -> PreparedData:
    try:
        return _build(steps, workspace, max_parts)
    except CorruptFileError:
        log.warning("The store has damaged files. All are checked now, and the damaged ones built again.")
        workspace.store.remove_corrupt()
        return _build(steps, workspace.reopened(), max_parts)


def _build(steps: Any, workspace: Workspace, max_parts: int | None) -> PreparedData:
    """Later sources download while the pool works on the first."""
    sources = workspace.job.inputs
    with workspace.store.in_use() as began:
        downloads = _in_background(
            [partial(steps.download, workspace, n, max_parts) for n in range(len(sources))]
        )
        prepared: PreparedData = steps.select(
            workspace, [to_shards(steps, workspace, each.result()) for each in downloads]
        )
    if max_parts is None:
        listings = {source.name: each.result() for source, each in zip(sources, downloads, strict=True)}
        workspace.history.record_preparation(
            Preparation(
                prepared.manifest.stem, began, snapshot_settings(workspace), listings, sorted(workspace.used)
            )
        )
    return prepared


def prepare(steps: Any, workspace: Workspace) -> Report:
    return preparation_report(build(steps, workspace))


def train(steps: Any, workspace: Workspace, manifest: StorePath) -> Report:
    history, start = workspace.history, plain.starting_run(workspace, manifest)
    if start and not history.model(start).exists():  # `gc` has freed what an old run started from
        before = {}
    else:
        before = steps.evaluate(workspace, manifest, start and str(history.model(start)))
        plain.check_gate(workspace, before)
    trained = steps.train(workspace, manifest, start, build_round)
    metrics = {"before": before, "after": steps.evaluate(workspace, manifest, str(trained.model))}
    record = steps.promote(workspace, manifest, trained, metrics)
    report = training_report(history, trained, metrics, record)
    report["report"] = _page(workspace, record, report)
    write_file(history.folder / _LAST_REPORT, json.dumps(report).encode())
    plain.finish(workspace)
    return report


def _page(workspace: Workspace, record: RunRecord, report: Report) -> str | None:
    """The model is whole without it, and a run that failed here would keep the job from new data."""
    try:
        return str(write_page(workspace, record, report))
    except Exception as error:
        log.warning("The run's report was not written: %r", error)
        return None


def last_manifest(workspace: Workspace) -> StorePath:
    """That of an unfinished run, or else of the job's last preparation."""
    if unfinished := plain.unfinished(workspace):
        return unfinished
    if (last := workspace.history.preparation()) is None:
        raise JobError(f"The job '{workspace.job.name}' has not been prepared in {workspace.store.root}.")
    return manifest_path(workspace.store, last.manifest)


def last_report(workspace: Workspace) -> Report:
    """That of `train`, for a flow that has had it run on another machine."""
    report: Report = json.loads((workspace.history.folder / _LAST_REPORT).read_bytes())
    return report


def evaluate(steps: Any, workspace: Workspace, model: str | None) -> Report:
    return {"metrics": steps.evaluate(workspace, build(steps, workspace).manifest, model)}


def pipeline(
    workspace: Workspace, prepare: Callable[[], Report], train: Callable[[StorePath], Report]
) -> Report:
    busy = f"Another run of the job '{workspace.job.name}' is at work on this store. Wait for it, or stop it."
    with hold_lock(workspace.history.folder / "lock", if_busy=busy):
        manifest = plain.unfinished(workspace)
        if manifest:
            log.info("This job has an unfinished run. It is finished first, on the data that it began with.")
        prepared = preparation_report(PreparedData(manifest)) if manifest else prepare()
        return prepared | train(to_store_path(prepared["manifest"]))


def to_shards(steps: Any, workspace: Workspace, raw: str) -> str:
    if workspace.listing(raw)[1].role == "exclude":
        return str(steps.words(workspace, raw))
    through = partial(_through, steps, workspace)
    records = steps.parse(workspace, through(raw, before="parse"))
    records = through(
        steps.words(workspace, records) if workspace.job.needs_word_hashes else records, before="augment"
    )
    records = steps.augment(workspace, records) if workspace.job.augment else records
    shards: str = steps.tokenize(workspace, through(steps.convert(workspace, records), before="tokenize"))
    return shards


def build_round(workspace: Workspace, raw: str) -> StorePath:
    """Rounds are many and small, so they are prepared inside the training task."""
    return plain.select(workspace, [to_shards(plain, workspace, raw)]).manifest


def _through(steps: Any, workspace: Workspace, parts: str, *, before: str) -> str:
    """Runs those of a kind's own stages that belong at this place, such as the join of qrels."""
    for stage in plain.stages(workspace, parts):
        parts = steps.stage(workspace, parts, stage) if stage.before == before else parts
    return parts


def _in_background(calls: list[Callable[[], T]]) -> list[Future[T]]:
    """On daemon threads, so that a fault or Ctrl-C need not wait for a long download."""
    turn = BoundedSemaphore(_DOWNLOADS_AT_ONCE)

    def run(call: Callable[[], T], future: Future[T]) -> None:
        try:
            with turn:
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    futures = [Future[T]() for _ in calls]
    for call, future in zip(calls, futures, strict=True):
        Thread(target=copy_context().run, args=(run, call, future), daemon=True).start()
    return futures
