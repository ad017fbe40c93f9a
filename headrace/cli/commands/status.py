"""`headrace status JOB`: what a run would do now and why, and the past runs."""

import json
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TextIO, TypedDict

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout
from headrace.errors import CorruptFileError, JobError

if TYPE_CHECKING:
    from headrace.reports.results import GateFigures
    from headrace.runs.history import History, RunRecord
    from headrace.scores import RunMetrics
    from headrace.shards.parts import Listing
    from headrace.store import Store
    from headrace.workspace import Workspace

FileChange = Literal["new", "removed", "changed"]
Forecast = Literal["start", "continue", "maybe", "fail", "nothing"]

_FORECASTS: dict[Forecast, str] = {
    "start": "A run would train.",
    "continue": "A run would first finish the unfinished one.",
    "maybe": "Only test data has changed. A run would train if that takes records from training.",
    "fail": "A run on this machine would fail.",
    "nothing": "A run would train nothing.",
}
_MAX_FILES_SHOWN = 10
_MAX_METRICS_SHOWN = 2


class SourceStatus(TypedDict):
    """What a run would build for one source."""

    parts: int
    would_build: dict[str, int]
    """By step, the number of parts that would be built from that step on."""
    files: dict[str, FileChange]
    """The files that differ from those of the last preparation."""


class PastRun(TypedDict):
    """A finished run of the job."""

    run: str
    time: str
    """When the run finished, in ISO 8601."""
    steps: int
    metrics: "RunMetrics"
    promoted: bool
    gate: "GateFigures | None"
    current: bool
    model: str | None
    """The model's folder, or None if garbage collection has freed it."""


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
    settings_since_last_run: list[str]
    current: str | None
    """The path of the job's current model."""
    runs: list[PastRun]
    """The finished runs, newest first."""


def status(job: JobFile, /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout) -> None:
    """Print what a run would rebuild and whether it would train. It reads the sources, but builds no part."""
    with replace(flags, workers=1).open_workspace(job) as workspace:
        result = _find_status(workspace)
        objective = workspace.job.objective
        metric_names = list(objective.plugin.metrics(objective.settings))[:_MAX_METRICS_SHOWN]
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, metric_names, stdout)


def _find_status(workspace: "Workspace") -> StatusResult:
    """Download each source, dry-run its steps, and compare with the last preparation and the last run."""
    from headrace.flows.prepare import build_shards
    from headrace.runs.history import history_of
    from headrace.runs.run import Run, UnfinishedRun
    from headrace.runs.settings_diff import diff_settings, snapshot_settings
    from headrace.steps.runner import dry_run
    from headrace.tasks.download import download
    from headrace.tasks.select import select

    job, history = workspace.job, history_of(workspace)
    preparation = history.preparation()
    runs = history.runs()
    settings = snapshot_settings(workspace)

    sources: dict[str, SourceStatus] = {}
    unreadable = {}
    cached_shards = []
    changed_roles = set()
    for number, source in enumerate(job.inputs):
        try:
            raw = download(workspace, number)
        except JobError as error:  # a machine that only trains lacks the sources, and still has runs to list
            unreadable[source.name] = str(error)
            continue
        listing, _ = workspace.listing(raw)
        shards, would_build = dry_run(workspace, partial(build_shards, raw=raw))
        if shards:
            cached_shards.append(shards)
        if would_build:
            changed_roles.add(source.role)
        old_digest = preparation.listings.get(source.name) if preparation else None
        files = _diff_files(workspace.store, old_digest, listing) if old_digest else {}
        sources[source.name] = {"parts": len(listing.parts), "would_build": would_build, "files": files}

    forecast: Forecast = "start"
    if UnfinishedRun(workspace).manifest():
        forecast = "continue"
    elif unreadable:
        forecast = "fail"
    elif runs and changed_roles and "train" not in changed_roles:
        forecast = "maybe"
    elif not (job.leased_source or changed_roles):
        run = Run.for_job(workspace, select(workspace, cached_shards).manifest, workspace.base_model, None)
        forecast = "nothing" if run.model.exists() else "start"

    since_last_run = []
    if runs:
        run_settings = settings | {"the base model": workspace.base_model.identity}
        since_last_run = diff_settings(runs[-1].settings, run_settings)
    return {
        "prepared": preparation is not None,
        "settings": diff_settings(preparation.settings, settings) if preparation else [],
        "sources": sources,
        "unreadable": unreadable,
        "training": forecast,
        "settings_since_last_run": since_last_run,
        "current": history.current and str(history.link),
        "runs": [_describe_run(history, record) for record in reversed(runs)],
    }


def _describe_run(history: "History", record: "RunRecord") -> PastRun:
    from msgspec import to_builtins

    model = history.model(record.run)
    return {
        "run": record.run,
        "time": to_builtins(record.time),
        "steps": record.steps,
        "metrics": record.metrics,
        "promoted": record.is_promoted,
        "gate": to_builtins(record.gate_result),
        "current": record.run == history.current,
        "model": str(model) if model.exists() else None,
    }


def _diff_files(store: "Store", old_digest: str, new: "Listing") -> dict[str, FileChange]:
    """Return the files that differ between a stored listing and a new one, or {} if an object is lost."""
    from headrace.shards.parts import Listing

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


def _hash_unshared_pieces(store: "Store", listing: "Listing", other: "Listing") -> dict[str, list[str]]:
    """Return, by file, the digests of the pieces in the parts that `other` lacks. Opens only those parts."""
    from headrace.shards.parts import Piece
    from headrace.store.hashing import digest

    other_parts = {part.data for part in other.parts}
    digests = defaultdict(list)
    for part in listing.parts:
        if part.data not in other_parts:
            for origin, piece in zip(part.origins, store.get_value(part.data, list[Piece]), strict=True):
                digests[origin.file].append(digest(piece.data))
    return digests


def _print_result(result: StatusResult, metric_names: list[str], stdout: TextIO) -> None:
    from headrace.cli.console import create_console, create_table
    from headrace.strings.escape import escape_control_chars

    lines = []
    if not result["prepared"]:
        lines.append("This job has not been prepared in this store.")
    if result["settings"]:
        lines += ["Changed since the last preparation:", *(f"  {line}" for line in result["settings"])]
    for name, source in result["sources"].items():
        lines += _format_source(name, source)
    lines += [f"{name} cannot be read: {cause}" for name, cause in result["unreadable"].items()]
    lines.append(_FORECASTS[result["training"]])
    lines += [f"  {line}" for line in result["settings_since_last_run"] if line not in result["settings"]]

    console = create_console(stdout)
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)
    if result["runs"]:
        table = create_table("Run", "Finished (UTC)", "Steps", *metric_names, "Outcome")
        for run in result["runs"]:
            table.add_row(*_format_run(run, metric_names))
        console.print(table)
    if result["current"]:
        console.print(f"Current model: {result['current']}", soft_wrap=True)


def _format_source(name: str, source: SourceStatus) -> list[str]:
    """Return a line on what would be built, followed by a line for each of the first changed files."""
    from headrace.cli.summary import pluralize

    parts = f"{source['parts']:,} {pluralize('part', source['parts'])}"
    steps = ", ".join(f"{count:,} from {step} on" for step, count in source["would_build"].items())
    files = list(source["files"].items())
    lines = [f"{name}: of {parts}, a run would build {steps or 'none'}."]
    lines += [f"  {change}: {file}" for file, change in files[:_MAX_FILES_SHOWN]]
    if len(files) > _MAX_FILES_SHOWN:
        lines.append(f"  and {len(files) - _MAX_FILES_SHOWN:,} more files")
    return lines


def _format_run(run: PastRun, metric_names: list[str]) -> list[str]:
    """Return the cells of one row in the table of runs."""
    values = [run["metrics"]["after"].get(name) for name in metric_names]
    scores = ["none" if value is None else f"{value:.4f}" for value in values]
    outcome = "current" if run["current"] else "promoted" if run["promoted"] else "refused"
    if not run["model"]:
        outcome += ", freed"
    return [run["run"], run["time"][:16].replace("T", " "), f"{run['steps']:,}", *scores, outcome]
