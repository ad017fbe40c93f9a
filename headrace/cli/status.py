"""What a run would do now, and why. It reads the sources, and builds nothing."""

from collections import defaultdict
from functools import partial
from typing import Any

import msgspec

from headrace.cli.summary import Report
from headrace.errors import CorruptFileError, JobError
from headrace.flows.prepare import build_shards
from headrace.runs.history import history_of
from headrace.runs.run import Run, UnfinishedRun
from headrace.runs.settings_diff import diff_settings, snapshot_settings
from headrace.shards.parts import Listing, Piece
from headrace.steps.runner import dry_run
from headrace.store import Store
from headrace.store.hashing import digest
from headrace.tasks.download import download
from headrace.tasks.select import select
from headrace.workspace import Workspace


def status(workspace: Workspace) -> Report:
    job, history = workspace.job, history_of(workspace)
    last, runs, settings = history.preparation(), history.runs(), snapshot_settings(workspace)
    sources, unreadable, shards = {}, {}, []
    for number, source in enumerate(job.inputs):
        try:
            raw = download(workspace, number)
        except JobError as error:  # a machine that only trains lacks the sources, and still has runs to list
            unreadable[source.name] = str(error)
            continue
        listing, _ = workspace.listing(raw)
        cached, would_build = dry_run(workspace, partial(build_shards, raw=raw))
        if cached:
            shards.append(cached)
        files = _changed_files(workspace.store, last.listings.get(source.name) if last else None, listing)
        sources[source.name] = {"parts": len(listing.parts), "would_build": would_build, "files": files}

    changed = {each.role for each in job.inputs if sources.get(each.name, {}).get("would_build")}
    training = "start"
    if UnfinishedRun(workspace).manifest():
        training = "continue"
    elif unreadable:
        training = "fail"
    elif runs and changed and "train" not in changed:
        training = "maybe"
    elif not (job.leased_source or changed):
        run = Run.of(workspace, select(workspace, shards).manifest, workspace.base_model, None)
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
    model, known = history_of(workspace).model(run.run), msgspec.to_builtins(run)
    shown = {key: known[key] for key in ("run", "time", "steps", "metrics", "promoted")}
    return shown | {
        "gate": known["verdict"],
        "current": run.run == history_of(workspace).current,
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
