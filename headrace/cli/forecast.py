"""Works out what a run would do now, for `headrace status`."""

import logging
from collections import defaultdict
from functools import partial
from typing import Any, Literal, TypedDict

from msgspec import to_builtins

from headrace.errors import CorruptFileError, JobError
from headrace.flows.night import predict_night
from headrace.flows.prepare import add_topics, build_shards, build_sources, link_sources, parse_source
from headrace.manifest import find_prepared
from headrace.reports.results import GateFigures, to_json_values
from headrace.runs.defaults import find_holdout_by
from headrace.runs.exports import find_behind
from headrace.runs.history import History, history_of
from headrace.runs.metrics import read_metrics
from headrace.runs.notices import count_vanished, list_notices
from headrace.runs.run_record import Outcome, RunRecord
from headrace.runs.settings_diff import diff_settings, find_differences, snapshot_settings
from headrace.runs.unfinished import UnfinishedRun, find_unfinished_runs
from headrace.scores import RunMetrics
from headrace.settings.job import HoldoutBy
from headrace.shards.parts import Listing, ListingRef, Piece
from headrace.shards.topics import concat_keys
from headrace.steps.runner import Rehearsal, dry_run
from headrace.steps.topics import count_shared_topics
from headrace.store import Store
from headrace.store.downloads import record_downloads
from headrace.store.hashing import digest
from headrace.store.paths import StorePath, sorted_glob
from headrace.tasks.download import download
from headrace.tasks.joint_stage import find_joint_stage
from headrace.tasks.recheck import list_present
from headrace.tasks.select import select
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

FileChange = Literal["new", "removed", "changed"]


Forecast = Literal["start", "continue", "maybe", "fail", "nothing"]


class SourceStatus(TypedDict):
    """What a run would build for one source."""

    parts: int
    would_build: dict[str, int]
    """By step, the number of parts that would be built from that step on."""
    files: dict[str, FileChange]
    """The files that differ from those of the last preparation."""


class Leak(TypedDict):
    """How far a source's split by record leaks. It covers the parts that have been prepared."""

    held_out: int
    shared: int
    """The held-out records whose conversation or prompt is also in training."""


class PastRun(TypedDict):
    """A finished run of the job."""

    run: str
    time: str
    """When the run finished, in ISO 8601."""
    steps: int
    metrics: RunMetrics
    promoted: bool
    outcome: Outcome
    gate: GateFigures | None
    current: bool
    settings: dict[str, Any]
    """Its values of the settings in which the listed runs differ. None means that a key was not set."""
    model: str | None
    """The model's folder, or None if garbage collection has freed it."""


class UnfinishedStatus(TypedDict):
    """A run of the job that has begun, and has no scored model yet."""

    run: str
    step: int
    """The last step that it has logged."""
    checkpoints: list[str]
    """The folders of its checkpoints, oldest first, which `evaluate` and `generate` take as `--model`."""
    continues: bool
    """Whether `headrace run` would continue it, with the job as it is now."""
    settings: dict[str, Any]
    """As in `PastRun`."""


class StatusResult(TypedDict):
    """The result of `headrace status`."""

    prepared: bool
    """Whether the job has been prepared in this store."""
    settings: list[str]
    """A line for each setting that has changed since the last preparation."""
    sources: dict[str, SourceStatus]
    unreadable: dict[str, str]
    """By source, why this machine cannot read it."""
    training: Forecast
    new_records: int | None
    """As in the `training` of the run that is due. Both are None unless the data is prepared, or the job has
    `replay`, `min_new` or `full_every`, which makes `status` prepare it."""
    replayed_records: int | None
    starts_from: str | None
    """The run whose model it would continue, or None for the base model."""
    skipped: str | None
    vanished_records: int | None
    """As in a run's result, or None if a source cannot be read."""
    notices: list[str]
    settings_since_last_run: list[str]
    current: str | None
    """The path of the job's current model."""
    pinned: bool
    exports_behind: list[str]
    """The names of the exports that do not have the current model, or have failed since."""
    holdout_by: HoldoutBy
    leaks: dict[str, Leak]
    """Under `holdout_by: record`, for each source with held-out records that can leak."""
    runs: list[PastRun]
    """The finished runs, newest first."""
    unfinished: list[UnfinishedStatus]


def _relate_sources(
    workspace: Workspace, cached_records: dict[str, ListingRef], sources: dict[str, SourceStatus]
) -> dict[str, ListingRef]:
    """Return the sources after the steps that need them all, or none if those would have to be built."""
    which = find_joint_stage(workspace)
    if which and any(status["would_build"] for status in sources.values()):
        return {}
    linked, would_build = dry_run(workspace, lambda dry: list(link_sources(dry, cached_records.values())))
    if which and (linked is None or would_build):
        for status in sources.values():
            status["would_build"] = {which.name: status["parts"]}
        return {}
    return dict(zip(cached_records, add_topics(workspace, linked or []), strict=True))


def find_status(workspace: Workspace) -> StatusResult:
    """Download each source, dry-run its steps, and compare with the last preparation and the last run."""
    job, history = workspace.job, history_of(workspace)
    preparation = history.preparation()
    runs = history.runs()
    settings = snapshot_settings(workspace)

    sources: dict[str, SourceStatus] = {}
    holdout_by = find_holdout_by(workspace)
    cached_records = {}
    unreadable = {}
    raws = []
    with record_downloads():
        for number, source in enumerate(job.inputs):
            try:
                raws.append(download(workspace, number))
            except JobError as error:  # a machine that only trains lacks the sources, and has runs to list
                unreadable[source.name] = str(error)
    for raw in raws:
        listing, source = workspace.load_listing(raw)
        records, would_build = dry_run(workspace, partial(parse_source, raw=raw))
        if records:
            cached_records[source.name] = records
        old_digest = preparation.listings.get(source.name) if preparation else None
        files = _diff_files(workspace.store, old_digest, listing) if old_digest else {}
        sources[source.name] = {"parts": len(listing.parts), "would_build": would_build, "files": files}

    parsed = _relate_sources(workspace, cached_records, sources)
    cached_shards = []
    for name, records in parsed.items():
        shards, would_build = dry_run(workspace, partial(build_shards, records=records))
        sources[name]["would_build"] |= would_build
        if shards:
            cached_shards.append(shards)
    changed = {name for name, status in sources.items() if status["would_build"]}
    changed_roles = {source.role for source in job.inputs if source.name in changed}

    forecast: Forecast = "start"
    unfinished_manifest = UnfinishedRun(workspace).manifest()
    is_incremental = job.training.replay is not None or bool(job.cadence.model_fields_set)
    night = None
    if unfinished_manifest:
        forecast = "continue"
        night = None if job.leased_source else predict_night(workspace, find_prepared(unfinished_manifest))
    elif unreadable:
        forecast = "fail"
    elif not job.leased_source and (is_incremental or not changed_roles):
        all_shards = build_sources(workspace, raws) if changed_roles else cached_shards
        night = predict_night(workspace, select(workspace, all_shards).manifest)
        forecast = "start" if night.trains else "nothing"
    elif runs and changed_roles and "train" not in changed_roles:
        forecast = "maybe"
    vanished = None if unreadable else _count_vanished(workspace, raws)

    if lost := history.lost_current:
        log.warning(
            "The current model, %s, is missing. `headrace promote` names another.", history.model(lost)
        )

    since_last_run = []
    if runs:
        run_settings = settings | {"the base model": workspace.base_model.identity}
        since_last_run = diff_settings(runs[-1].settings, run_settings)
    unfinished = find_unfinished_runs(workspace)
    snapshots = {record.run: record.settings for record in runs}
    snapshots |= {folder.name: run_file.get("job_settings", {}) for folder, run_file in unfinished}
    differences = find_differences(snapshots)
    return {
        "prepared": preparation is not None,
        "settings": diff_settings(preparation.settings, settings) if preparation else [],
        "sources": sources,
        "unreadable": unreadable,
        "training": forecast,
        "new_records": night.novelty.new if night else None,
        "replayed_records": night.novelty.replayed if night else None,
        "starts_from": night.start if night else None,
        "skipped": night.skipped if night else None,
        "vanished_records": vanished,
        "notices": list_notices(workspace, vanished or 0),
        "settings_since_last_run": since_last_run,
        "current": history.current and str(history.link),
        "pinned": history.is_pinned,
        "exports_behind": find_behind(history, [export.name for export in job.exports]),
        "holdout_by": holdout_by,
        "leaks": _measure_leaks(workspace, parsed) if holdout_by == "record" else {},
        "runs": [_describe_run(history, record, differences[record.run]) for record in reversed(runs)],
        "unfinished": [
            _describe_unfinished(workspace, folder, differences[folder.name]) for folder, _ in unfinished
        ],
    }


def _count_vanished(workspace: Workspace, raws: list[ListingRef]) -> int | None:
    if history_of(workspace).current is None or workspace.job.leased_source:
        return 0
    rehearsal = Rehearsal(workspace)
    try:
        present = [list_present(rehearsal, raw) for raw in raws[: len(workspace.job.sources)]]
    except JobError as error:
        log.warning("A run would fail: %s", error)
        return None
    return count_vanished(workspace, concat_keys(present))


def _measure_leaks(workspace: Workspace, parsed: dict[str, ListingRef]) -> dict[str, Leak]:
    """Count the leaks of each scored source of conversations, and of any other that has some."""
    job = workspace.job
    sources = [source for source in job.sources if source.name in parsed and not source.is_leased]
    counts = count_shared_topics(
        workspace, [workspace.load_listing(parsed[each.name])[0] for each in sources]
    )
    leaks: dict[str, Leak] = {}
    for source, (held_out, shared) in zip(sources, counts, strict=True):
        if shared or (job.held_out_fraction(source) and job.kinds[source.kind].plugin.has_dialogue):
            leaks[source.name] = {"held_out": held_out, "shared": shared}
    return leaks


def _describe_unfinished(
    workspace: Workspace, folder: StorePath, settings: dict[str, Any]
) -> UnfinishedStatus:
    return {
        "run": folder.name,
        "step": max((line["step"] for line in read_metrics(folder)), default=0),
        "checkpoints": [str(path) for path in sorted_glob(folder, "checkpoints/step-*") if path.exists()],
        "continues": folder.name == UnfinishedRun(workspace).run_id(),
        "settings": settings,
    }


def _describe_run(history: History, record: RunRecord, settings: dict[str, Any]) -> PastRun:
    model = history.model(record.run)
    return {
        "run": record.run,
        "time": to_builtins(record.time),
        "steps": record.steps,
        "metrics": record.metrics,
        "promoted": record.is_promoted,
        "outcome": record.main_decision.outcome,
        "gate": to_json_values(record.gate_result),
        "current": record.run == history.current,
        "settings": settings,
        "model": str(model) if model.exists() else None,
    }


def _diff_files(store: Store, old_digest: str, new: Listing) -> dict[str, FileChange]:
    """Return the files that differ between a stored listing and a new one, or {} if an object is lost."""

    try:
        old = store.get_value(old_digest, Listing)
        new_pieces = _hash_unshared_pieces(store, new, old)
        old_pieces = _hash_unshared_pieces(store, old, new)
    except CorruptFileError:
        return {}
    old_files = {origin.file for part in old.parts for origin in part.origins}
    new_files = {origin.file for part in new.parts for origin in part.origins}
    changes: dict[str, FileChange] = {}
    for file in sorted(old_files | new_files):
        if file not in old_files:
            changes[file] = "new"
        elif file not in new_files:
            changes[file] = "removed"
        elif new_pieces.get(file) != old_pieces.get(file):
            changes[file] = "changed"
    return changes


def _hash_unshared_pieces(store: Store, listing: Listing, other: Listing) -> dict[str, list[str]]:
    """Return, by file, the digests of the pieces in the parts that `other` lacks. Opens only those parts."""

    other_parts = {part.data for part in other.parts}
    digests = defaultdict(list)
    for part in listing.parts:
        if part.data not in other_parts:
            for origin, piece in zip(part.origins, store.get_value(part.data, list[Piece]), strict=True):
                digests[origin.file].append(digest(piece.data))
    return digests
