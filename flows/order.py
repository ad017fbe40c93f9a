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
from headrace.errors import DamagedError, JobError
from headrace.manifest import manifest_named
from headrace.reports.page import write_page
from headrace.reports.results import Report, preparation_report, training_report
from headrace.runs.history import Finished, Preparation
from headrace.runs.settings_diff import settings_of
from headrace.steps.select import Prepared
from headrace.store.paths import Place, locked, place, write_file
from headrace.workspace import Workspace

T = TypeVar("T")

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
_LAST_REPORT = "report.json"


def build(steps: Any, workspace: Workspace, max_parts: int | None = None) -> Prepared:
    try:
        return _build(steps, workspace, max_parts)
    except DamagedError:
        log.warning("The store has damaged files. All are checked now, and the damaged ones built again.")
        workspace.store.remove_damaged()
        return _build(steps, workspace.reopened(), max_parts)


def _build(steps: Any, workspace: Workspace, max_parts: int | None) -> Prepared:
    """Later sources download while the pool works on the first."""
    sources = workspace.job.inputs
    with workspace.store.in_use() as began:
        downloads = _in_background(
            [partial(steps.download, workspace, n, max_parts) for n in range(len(sources))]
        )
        prepared: Prepared = steps.select(
            workspace, [to_shards(steps, workspace, each.result()) for each in downloads]
        )
    if max_parts is None:
        listings = {source.name: each.result() for source, each in zip(sources, downloads, strict=True)}
        workspace.history.prepared(
            Preparation(
                prepared.manifest.stem, began, settings_of(workspace), listings, sorted(workspace.used)
            )
        )
    return prepared


def prepare(steps: Any, workspace: Workspace) -> Report:
    return preparation_report(build(steps, workspace))


def train(steps: Any, workspace: Workspace, manifest: Place) -> Report:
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


def _page(workspace: Workspace, record: Finished, report: Report) -> str | None:
    """The model is whole without it, and a run that failed here would keep the job from new data."""
    try:
        return str(write_page(workspace, record, report))
    except Exception as error:
        log.warning("The run's report was not written: %r", error)
        return None


def last_manifest(workspace: Workspace) -> Place:
    """That of an unfinished run, or else of the job's last preparation."""
    if unfinished := plain.unfinished(workspace):
        return unfinished
    if (last := workspace.history.preparation()) is None:
        raise JobError(f"The job '{workspace.job.name}' has not been prepared in {workspace.store.root}.")
    return manifest_named(workspace.store, last.manifest)


def last_report(workspace: Workspace) -> Report:
    """That of `train`, for a flow that has had it run on another machine."""
    report: Report = json.loads((workspace.history.folder / _LAST_REPORT).read_bytes())
    return report


def evaluate(steps: Any, workspace: Workspace, model: str | None) -> Report:
    return {"metrics": steps.evaluate(workspace, build(steps, workspace).manifest, model)}


def pipeline(workspace: Workspace, prepare: Callable[[], Report], train: Callable[[Place], Report]) -> Report:
    busy = f"Another run of the job '{workspace.job.name}' is at work on this store. Wait for it, or stop it."
    with locked(workspace.history.folder / "lock", if_busy=busy):
        manifest = plain.unfinished(workspace)
        if manifest:
            log.info("This job has an unfinished run. It is finished first, on the data that it began with.")
        prepared = preparation_report(Prepared(manifest)) if manifest else prepare()
        return prepared | train(place(prepared["manifest"]))


def to_shards(steps: Any, workspace: Workspace, raw: str) -> str:
    if workspace.listing(raw)[1].role == "exclude":
        return str(steps.words(workspace, raw))
    through = partial(_through, steps, workspace)
    records = steps.parse(workspace, through(raw, before="parse"))
    records = through(
        steps.words(workspace, records) if workspace.job.compares_prose else records, before="augment"
    )
    records = steps.augment(workspace, records) if workspace.job.augment else records
    shards: str = steps.tokenize(workspace, through(steps.convert(workspace, records), before="tokenize"))
    return shards


def build_round(workspace: Workspace, raw: str) -> Place:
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
