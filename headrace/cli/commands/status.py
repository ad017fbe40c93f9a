"""`headrace status JOB`: what a run would do now and why, and the past runs."""

import json
from typing import TYPE_CHECKING, Any, TextIO

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout

if TYPE_CHECKING:
    from headrace.cli.forecast import Forecast, Leak, PastRun, SourceStatus, StatusResult, UnfinishedStatus

_FORECASTS: dict["Forecast", str] = {
    "start": "A run would train.",
    "continue": "A run would first finish the unfinished one, unless `headrace abandon` discards it.",
    "maybe": "Only test data has changed. A run would train if that takes records from training.",
    "fail": "A run on this machine would fail.",
    "nothing": "A run would train nothing.",
}
_RECORD_SPLIT = (
    "This job is split by record. A conversation's other turns, a prompt's other answers, or a copy under "
    "another system prompt can be trained on, and make a model look better than it is."
)
_SWITCH = "Set `holdout_by: topic` to keep them together. The next run then trains on the new split."
_MAX_FILES_SHOWN = 10
_MAX_METRICS_SHOWN = 2


def status(job: JobFile, /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout) -> None:
    """Print what a run would rebuild and whether it would train.

    It reads the sources. It prepares them only for a job with `replay`, `min_new` or `full_every`.
    """
    from headrace.cli.forecast import find_status

    with flags.open_workspace(job) as workspace:
        result = find_status(workspace)
        metric_names = [name for name in workspace.job.metrics if "/" not in name][:_MAX_METRICS_SHOWN]
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, metric_names, stdout)


def _print_result(result: "StatusResult", metric_names: list[str], stdout: TextIO) -> None:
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
    lines += [_FORECASTS[result["training"]], *_format_prediction(result), *result["notices"]]
    if changes := [line for line in result["settings_since_last_run"] if line not in result["settings"]]:
        lines += ["Changed since the last run:", *(f"  {line}" for line in changes)]
    if result["leaks"]:
        lines += [
            _RECORD_SPLIT,
            *(_format_leak(name, leak) for name, leak in result["leaks"].items()),
            _SWITCH,
        ]

    console = create_console(stdout)
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)
    if result["runs"]:
        table = create_table(
            "Run", "Finished (UTC)", "Steps", *map(escape_control_chars, metric_names), "Outcome"
        )
        for run in result["runs"]:
            table.add_row(*_format_run(run, metric_names))
        console.print(table)
    lines = [line for run in result["unfinished"] for line in _format_unfinished(run)]
    runs: list[PastRun | UnfinishedStatus] = [*result["unfinished"], *result["runs"]]
    if differences := [
        f"  {run['run']}  {_format_settings(run['settings'])}" for run in runs if run["settings"]
    ]:
        lines += ["The runs differ in these settings:", *differences]
    if lines:
        console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)
    if result["current"]:
        console.print(f"Current model{', pinned' * result['pinned']}: {result['current']}", soft_wrap=True)
    if behind := ", ".join(result["exports_behind"]):
        console.print(
            f"These exports have failed, or lack it: {behind}. Run `headrace export`.", soft_wrap=True
        )


def _format_prediction(result: "StatusResult") -> list[str]:
    if result["skipped"]:
        return [f"  {result['skipped']}."]
    new, replayed, start = result["new_records"], result["replayed_records"], result["starts_from"]
    if start:
        return [f"  From the model of {start}, on {new:,} new and {replayed:,} replayed records."]
    return [f"  From the base model, on {new:,} records."] if new else []


def _format_unfinished(run: "UnfinishedStatus") -> list[str]:
    fate = "A run would continue it" if run["continues"] else "It has other settings, so a run would leave it"
    return [
        f"Unfinished: {run['run']}, at step {run['step']:,}. {fate}.",
        *(f"  checkpoint: {path}" for path in run["checkpoints"]),
    ]


def _format_settings(settings: dict[str, Any]) -> str:
    """Return the settings on one line. A digest shows by its first digits."""
    return ", ".join(
        f"{key}: {'not set' if value is None else str(value)[:6] if key.startswith('the ') else value}"
        for key, value in settings.items()
    )


def _format_leak(name: str, leak: "Leak") -> str:
    if not leak["held_out"]:
        return f"  {name}: no prepared record is held out."
    return (
        f"  {name}: {leak['shared']:,} of {leak['held_out']:,} held-out records share a topic with training."
    )


def _format_source(name: str, source: "SourceStatus") -> list[str]:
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


def _format_run(run: "PastRun", metric_names: list[str]) -> list[str]:
    """Return the cells of one row in the table of runs."""
    values = [run["metrics"]["after"].get(name) for name in metric_names]
    scores = ["none" if value is None else f"{value:.4f}" for value in values]
    outcome: str = "current" if run["current"] else run["outcome"]
    if not run["model"]:
        outcome += ", freed"
    return [run["run"], run["time"][:16].replace("T", " "), f"{run['steps']:,}", *scores, outcome]
