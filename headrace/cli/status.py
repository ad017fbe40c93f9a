"""What a run would do now, and why. It reads the sources, and builds nothing."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec

from headrace import steps
from headrace.errors import CorruptFileError, JobError
from headrace.flows import order
from headrace.reports.results import Report
from headrace.runs.run import Run
from headrace.runs.settings_diff import diff_settings, snapshot_settings
from headrace.shards.parts import Listing, Piece
from headrace.steps.runner import NotCachedError
from headrace.store import Store
from headrace.store.hashing import digest
from headrace.workspace import Workspace


def status(workspace: Workspace) -> Report:
    job, history = workspace.job, workspace.history
    last, runs, settings = history.preparation(), history.runs(), snapshot_settings(workspace)
    sources, unreadable, shards = {}, {}, []
    for number, source in enumerate(job.inputs):
        try:
            raw = steps.download(workspace, number)
        except JobError as error:  # a machine that only trains lacks the sources, and still has runs to list
            unreadable[source.name] = str(error)
            continue
        listing, workspace.missing = workspace.listing(raw)[0], {}
        with suppress(NotCachedError):
            shards.append(order.to_shards(steps, workspace, raw))
        files = _changed_files(workspace.store, last.listings.get(source.name) if last else None, listing)
        sources[source.name] = {"parts": len(listing.parts), "would_build": workspace.missing, "files": files}
    workspace.missing = None

    changed = {each.role for each in job.inputs if sources.get(each.name, {}).get("would_build")}
    training = "start"
    if steps.unfinished(workspace):
        training = "continue"
    elif unreadable:
        training = "fail"
    elif runs and changed and "train" not in changed:
        training = "maybe"
    elif not (job.leased_source or changed):
        run = Run.of(workspace, steps.select(workspace, shards).manifest, workspace.base_model, None)
        training = "nothing" if run.model.exists() else "start"
    since_run = (
        diff_settings(runs[-1].settings, settings | {"the base model": workspace.base_model.identity})
        if runs
        else []
    )
    return {
        "prepared": last is not None,
        "settings": diff_settings(last.settings, settings) if last else [],
        "sources": sources,
        "unreadable": unreadable,
        "training": training,
        "settings_since_last_run": since_run,
        "current": history.current and str(history.link),
        "runs": [_past(workspace, each) for each in reversed(runs)],
    }


def _past(workspace: Workspace, run: Any) -> Report:
    model, known = workspace.history.model(run.run), msgspec.to_builtins(run)
    shown = {key: known[key] for key in ("run", "time", "steps", "metrics", "promoted")}
    return shown | {
        "gate": known["verdict"],
        "current": run.run == workspace.history.current,
        "model": str(model) if model.exists() else None,
    }


def _changed_files(store: Store, before: str | None, now: Listing) -> dict[str, str]:
    """Only the parts that differ are opened."""
    try:
        old = store.get_value(before, Listing) if before else None
        if old is None:
            return {}
        ours, theirs = _pieces(store, now, old), _pieces(store, old, now)
    except CorruptFileError:
        return {}
    known, present = ({origin.file for part in each.parts for origin in part.origins} for each in (old, now))
    return {
        file: "new" if file not in known else "removed" if file not in present else "changed"
        for file in sorted({*ours, *theirs, *(known ^ present)})
        if ours.get(file) != theirs.get(file) or (file in known) != (file in present)
    }


def _pieces(store: Store, listing: Listing, other: Listing) -> dict[str, list[str]]:
    shared, found = {part.data for part in other.parts}, defaultdict(list)
    for part in (part for part in listing.parts if part.data not in shared):
        for origin, piece in zip(part.origins, store.get_value(part.data, list[Piece]), strict=True):
            found[origin.file].append(digest(piece.data))
    return found
