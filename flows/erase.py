"""Erasure: search -> block and mark -> purge -> prepare -> collect the garbage."""

import logging
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec import structs

from headrace.erasure.marked import find_descendants, find_learners
from headrace.erasure.purge import remove_carried, remove_holders, remove_quotes
from headrace.erasure.result import EraseResult, describe_findings
from headrace.erasure.scanning import Query
from headrace.erasure.search import Findings, Request, find_records
from headrace.erasure.traces import find_traces
from headrace.errors import BusyError, HeadraceError, JobError
from headrace.flows.prepare import prepare_data
from headrace.reports.history_page import refresh_history_page
from headrace.runs.defaults import save_defaults
from headrace.runs.erasures import (
    Erasure,
    find_marked,
    read_erasures,
    receipt_path,
    save_erasure,
)
from headrace.runs.gc import collect_garbage
from headrace.runs.history import History, history_of
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

RemoveArtifacts = Callable[[Query], int | None]


def search_job(workspace: Workspace, request: Request) -> EraseResult:
    """Return what an erasure would take out, and change nothing."""
    with workspace.store.protect_from_gc():
        result = _search(workspace, request)[1]
        if not result["records"]:
            result["remaining"] = find_traces(workspace.store, Query(request.texts))
    return result


def erase_job(workspace: Workspace, request: Request, remove_artifacts: RemoveArtifacts) -> EraseResult:
    """Erase the matching records, and finish any erasure that was cut short.

    The receipt comes first, and has all that the later steps need. Open `workspace` without
    `protect_from_gc`.
    """
    store, history, query = workspace.store, history_of(workspace), Query(request.texts)
    with history.lock_job(workspace.job.name):
        earlier = read_erasures(history)
        if any(each.places == _digest_places(request) and not each.completed for each in earlier):
            request = request._replace(places=())  # the lines may have been deleted since
        with store.protect_from_gc():
            findings, result = _search(workspace, request)
            save_defaults(workspace)
            _save_receipt(history, request, findings, result)
        erasures = read_erasures(history)
        pending = [erasure for erasure in erasures if not erasure.completed]
        traces = [] if pending else find_traces(store, query)
        if not (pending or traces or result["records"] or (erasures and request == Request())):
            return result

        if pending or traces:
            hits = [*findings.present, *findings.past] if request.places else findings.present
            result["deployments"] = remove_carried(workspace, {each.hit.origin.file for each in hits}, query)
            result["deleted_runs"] = _purge(workspace, pending, traces)
        result["artifacts"] = remove_artifacts(query)
        for erasure in pending:
            save_erasure(history, structs.replace(erasure, completed=datetime.now(UTC)))
        refresh_history_page(history, workspace.job.name)
        result["remaining"] = find_traces(store, query) if pending or traces else []
        result["erased"] = bool(pending or result["records"] or request == Request())
        if receipts := pending or [each for each in erasures if findings.hashes & {*each.blocked}]:
            result["receipt"] = str(receipt_path(history, receipts[-1]))
    return result


def _search(workspace: Workspace, request: Request) -> tuple[Findings, EraseResult]:
    findings, history = find_records(workspace, request), history_of(workspace)
    return findings, describe_findings(history, findings, find_learners(history, findings))


def _save_receipt(history: History, request: Request, findings: Findings, result: EraseResult) -> None:
    """Block the records and mark the runs, in one write, unless earlier receipts have done all of that."""
    earlier, places = read_erasures(history), _digest_places(request)
    manifests = {name for name, jobs in findings.holders.items() if history.folder.name in jobs}
    is_blocked = findings.hashes <= {key for erasure in earlier for key in erasure.blocked}
    is_listed = manifests <= {name for erasure in earlier for name in erasure.manifests}
    if not result["records"] or (
        earlier and is_blocked and is_listed and {*result["runs"]} <= find_marked(history)
    ):
        return
    if not is_blocked and any(erasure.places == places for erasure in earlier):
        raise JobError(
            f"--record {' '.join(request.places)} has been erased before, and now names another record. "
            "If you mean that one too, name it with --match."
        )
    now = datetime.now(UTC)
    erasure = Erasure(
        id=f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}",
        time=now,
        records=len(result["records"]),
        blocked=sorted(findings.hashes),
        runs=result["runs"],
        manifests=sorted(manifests),
        descendants=find_descendants(history.store, result["runs"]),
        places=places or "",
    )
    save_erasure(history, erasure)


def _digest_places(request: Request) -> str | None:
    return digest_value(sorted(request.places)) if request.places else None


def _purge(workspace: Workspace, pending: list[Erasure], traces: list[str]) -> list[str]:
    """Do what the receipts ask, and return the deleted runs. Mere traces cost only caches and quotes."""
    store, history, deleted = workspace.store, history_of(workspace), []
    try:
        store.check_idle()
    except BusyError as error:
        done = "The records are blocked and the models marked, but their text is not yet removed. "
        raise BusyError(f"{done * bool(pending)}{error} Repeat this command when that has ended.") from None
    if pending:
        deleted = remove_holders(history, {name for erasure in pending for name in erasure.manifests})
        _prepare_again(workspace)
    elif any(path.startswith(f"{history.folder}/") for path in traces):  # a report outlasts its data
        remove_quotes(history)
    collect_garbage(store, None, dry_run=False)
    store.drop_stale_copies()
    return deleted


def _prepare_again(workspace: Workspace) -> None:
    """Prepare the job without the records, so that the caches of its other records are kept."""
    try:
        prepare_data(workspace)
    except (HeadraceError, OSError) as error:
        log.warning("The job could not be prepared again, so its next run builds every part: %s", error)
