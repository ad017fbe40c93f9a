"""Erasure: search -> block and mark -> purge -> prepare -> collect the garbage."""

import logging
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import structs

from headrace.erasure.marked import find_learners
from headrace.erasure.purge import find_traces, remove_carried, remove_holders
from headrace.erasure.result import EraseResult, describe_findings
from headrace.erasure.scanning import Query
from headrace.erasure.search import Findings, find_records
from headrace.errors import BusyError, HeadraceError
from headrace.flows.prepare import prepare_data
from headrace.reports.history_page import refresh_history_page
from headrace.runs.defaults import save_defaults
from headrace.runs.erasures import (
    Erasure,
    find_blocked,
    find_marked,
    read_erasures,
    receipt_path,
    save_erasure,
)
from headrace.runs.gc import collect_garbage
from headrace.runs.history import History, history_of
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

RemoveArtifacts = Callable[[Query], int | None]


def search_job(workspace: Workspace, texts: Sequence[str], places: Sequence[str]) -> EraseResult:
    """Return what an erasure would take out, and change nothing."""
    with workspace.store.protect_from_gc():
        findings, history = find_records(workspace, texts, places), history_of(workspace)
        result = describe_findings(history, findings, find_learners(history, findings))
        if not result["records"]:
            result["remaining"] = find_traces(workspace.store, Query(tuple(texts)))
    return result


def erase_job(
    workspace: Workspace, texts: Sequence[str], places: Sequence[str], remove_artifacts: RemoveArtifacts
) -> EraseResult:
    """Erase the matching records, and finish any erasure that was cut short.

    The receipt comes first, and has all that the later steps need. Open `workspace`
    without `protect_from_gc`.
    """
    store, history, query = workspace.store, history_of(workspace), Query(tuple(texts))
    with history.lock_job(workspace.job.name):
        with store.protect_from_gc():
            findings = find_records(workspace, texts, places)
            result = describe_findings(history, findings, find_learners(history, findings))
            save_defaults(workspace)
            _save_receipt(history, findings, result)
        pending = [erasure for erasure in read_erasures(history) if not erasure.completed]
        if not (pending or result["records"] or find_traces(store, query)):
            return result
        try:
            store.check_idle()
        except BusyError as error:
            raise BusyError(
                f"The records are blocked and the models marked, but their text is not yet removed. {error} "
                "Repeat this command when that has ended."
            ) from None
        files = {each.hit.origin.file for each in (*findings.present, *findings.past)}
        result["deployments"] = remove_carried(workspace, files, query)
        result["deleted_runs"] = remove_holders(
            history, {name for each in pending for name in each.manifests}
        )
        _prepare_again(workspace)
        collect_garbage(store, None, dry_run=False)
        store.drop_stale_copies()
        result["artifacts"] = remove_artifacts(query)
        for erasure in pending:
            save_erasure(history, structs.replace(erasure, completed=datetime.now(UTC)))
        refresh_history_page(history, workspace.job.name)
        result["erased"], result["remaining"] = True, find_traces(store, query)
        if erasures := pending or [
            each for each in read_erasures(history) if findings.hashes & {*each.blocked}
        ]:
            result["receipt"] = str(receipt_path(history, erasures[-1]))
    return result


def _save_receipt(history: History, findings: Findings, result: EraseResult) -> None:
    """Block the records and mark the runs, in one write, unless earlier receipts have done all of that."""
    manifests = {name for name, jobs in findings.holders.items() if history.folder.name in jobs}
    listed = {name for erasure in read_erasures(history) for name in erasure.manifests}
    is_known = findings.hashes <= find_blocked(history) and {*result["runs"]} <= find_marked(history)
    if not (is_known and manifests <= listed):
        now = datetime.now(UTC)
        name = f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:6]}"
        blocked, count = sorted(findings.hashes), len(result["records"])
        save_erasure(history, Erasure(name, now, count, blocked, result["runs"], sorted(manifests)))


def _prepare_again(workspace: Workspace) -> None:
    """Prepare the job without the records, so that the caches of its other records are kept."""
    try:
        prepare_data(workspace)
    except (HeadraceError, OSError) as error:
        log.warning("The job could not be prepared again, so its next run builds every part: %s", error)
