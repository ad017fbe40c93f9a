"""Stores the pieces that a source has cut, as raw parts. Those of some jobs are screened first."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from headrace.job.job import JobSource
from headrace.plugin import Notes
from headrace.shards.parts import Bundle, Origin, Part
from headrace.steps.screen import ERASED_NOTE, Screen, screen_parts
from headrace.store.downloads import record_downloads
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def store_parts(
    workspace: Workspace, source: JobSource, bundles: Iterable[Bundle], notes: Notes
) -> list[Part]:
    """Return a raw part for each bundle. What screening takes out is counted in `notes`."""
    screen = Screen.for_source(workspace, source)
    if screen.is_active:
        return _store_screened(workspace, source, screen, bundles, notes)
    stored: list[tuple[list[Origin], Future[str]]] = []
    with ThreadPoolExecutor(1) as thread:  # one part is hashed and written while the next is read
        for origins, pieces in bundles:
            if stored:
                stored[-1][1].result()
            stored.append((origins, thread.submit(workspace.store.put_value, pieces)))
    return [Part(origins, digest.result()) for origins, digest in stored]


def _store_screened(
    workspace: Workspace, source: JobSource, screen: Screen, bundles: Iterable[Bundle], notes: Notes
) -> list[Part]:
    """Screen the parts, and discard the source's downloads unless they have proved clean."""
    may_keep = bool(screen.filters) and all(ref.create().keeps_downloads for ref in screen.filters)
    parts, found = [], Notes()
    with record_downloads(must_go=not may_keep) as downloads:
        for origins, screened in screen_parts(workspace, screen, bundles):
            parts.append(Part(origins, screened.data))
            found.update(screened.notes)
        downloads.must_go = ERASED_NOTE in found or (bool(found) and not may_keep)
    if found and downloads.used and downloads.must_go:
        log.info(
            "%s: its download holds what must not be stored, so it is fetched anew each time.", source.name
        )
    elif found and downloads.used:
        log.warning(
            "%s: under `keep_downloads`, its personal data stays in the store's downloads.", source.name
        )
    notes.update(found)
    return parts
