"""The order of the steps, written once. `steps` is `headrace.tasks` in a flow, else `headrace.steps`."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from pathlib import Path
from threading import BoundedSemaphore, Thread
from typing import Any, TypeVar

from headrace import steps as plain
from headrace.flows.reports import Report, preparation_report, rounds_report
from headrace.steps.select import Prepared
from headrace.store import DamagedError
from headrace.workspace import Workspace

T = TypeVar("T")

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8


def build(steps: Any, workspace: Workspace, max_parts: int | None = None) -> Prepared:
    try:
        return _build(steps, workspace, max_parts)
    except DamagedError:
        log.warning("The store has damaged files. All are checked now, and the damaged ones built again.")
        workspace.store.remove_damaged()
        return _build(steps, workspace.reopened(), max_parts)


def _build(steps: Any, workspace: Workspace, max_parts: int | None) -> Prepared:
    """Later sources download while the pool works on the first."""
    sources = range(len(workspace.job.sources))
    downloads = _in_background([partial(steps.download, workspace, source, max_parts) for source in sources])
    shards = [_to_shards(steps, workspace, download.result()) for download in downloads]
    prepared: Prepared = steps.select(workspace, shards)
    return prepared


def prepare(steps: Any, workspace: Workspace) -> Report:
    return preparation_report(build(steps, workspace))


def train(steps: Any, workspace: Workspace, manifest: Path) -> Report:
    before = steps.evaluate(workspace, manifest)
    trained = steps.train(workspace, manifest, _build_round)
    after = steps.evaluate(workspace, manifest, str(trained.model))
    plain.finish(workspace)
    return {
        "model": str(trained.model),
        "steps": trained.steps,
        "metrics": {"before": before, "after": after},
        **({"rounds": rounds_report(*trained.rounds)} if trained.rounds else {}),
    }


def evaluate(steps: Any, workspace: Workspace, model: str | None) -> Report:
    return {"metrics": steps.evaluate(workspace, build(steps, workspace).manifest, model)}


def pipeline(workspace: Workspace, prepare: Callable[[], Report], train: Callable[[Path], Report]) -> Report:
    manifest = plain.unfinished(workspace)
    if manifest:
        log.info("This job has an unfinished run. It is finished first, on the data that it began with.")
    prepared = preparation_report(Prepared(manifest)) if manifest else prepare()
    return prepared | train(Path(prepared["manifest"]))


def _to_shards(steps: Any, workspace: Workspace, raw: str) -> str:
    through = partial(_through, steps, workspace)
    records = through(steps.parse(workspace, through(raw, before="parse")), before="augment")
    records = steps.augment(workspace, records) if workspace.job.augment else records
    shards: str = steps.tokenize(workspace, through(steps.convert(workspace, records), before="tokenize"))
    return shards


def _build_round(workspace: Workspace, raw: str) -> Path:
    """Rounds are many and small, so they are prepared inside the training task."""
    return plain.select(workspace, [_to_shards(plain, workspace, raw)]).manifest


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
