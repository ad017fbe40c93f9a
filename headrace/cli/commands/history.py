"""`headrace history JOB`: the job's nights, as a table and as a page."""

import json
from typing import TYPE_CHECKING, TextIO

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout

if TYPE_CHECKING:
    from headrace.reports.history import HistoryResult, Night


def history(job: JobFile, /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout) -> None:
    """Print every finished run with its verdict, and write the history page. It reads no source."""
    from headrace.reports.history import read_timeline
    from headrace.reports.history_page import write_history_page
    from headrace.runs.history import history_of

    with flags.open_workspace(job) as workspace:
        job_history = history_of(workspace)
        job_history.keep_reports()
        timeline = read_timeline(job_history)
        page = write_history_page(job_history, workspace.job.name, timeline)
        result: HistoryResult = {"runs": timeline.nights, "page": str(page), "pinned": job_history.is_pinned}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, stdout)


def _print_result(result: "HistoryResult", stdout: TextIO) -> None:
    from headrace.cli.console import create_console, create_table
    from headrace.strings.escape import escape_control_chars

    console, nights = create_console(stdout), result["runs"]
    metric = next((name for night in reversed(nights) for name in night["shared"]), "Score")
    table = create_table("Night", "Run", "Finished (UTC)", "Read", "Dropped", metric, "On records", "Outcome")
    costs = create_table("Night", "Started from", "New", "Replayed", "Tokens", "Minutes")
    lines = []
    for night in nights:
        table.add_row(*_format_night(night, metric, is_pinned=result["pinned"]))
        costs.add_row(*_format_cost(night))
        remarks = [] if night["outcome"] == "promoted" and not night["events"] else [night["verdict"]]
        remarks += [f"warning: {warning}" for warning in night["warnings"]]
        remarks += [f"changed: {line}" for line in night["settings"]]
        remarks += [f"{_format_time(event['time'])}: {event['text']}" for event in night["events"]]
        shared = night["shared"].get(metric)
        if shared and shared["since"] == night["night"] > 1:
            remarks.append("From here on, the scores are on other records than before.")
        if remarks:
            lines += [f"Night {night['night']}:", *(f"  {remark}" for remark in remarks)]
    console.print(*([table, costs] if nights else ["This job has no finished run in this store."]))
    console.print(escape_control_chars("\n".join([*lines, f"Page: {result['page']}"])), soft_wrap=True)


def _format_night(night: "Night", metric: str, *, is_pinned: bool) -> list[str]:
    """Return the cells of one row. A figure that the store no longer has is left empty."""
    from headrace.cli.summary import format_number

    sources, shared = night["sources"].values(), night["shared"].get(metric)
    read = sum(counts["read"] for counts in sources)
    dropped = sum(count for counts in sources for count in counts["dropped"].values())
    volume = [f"{read:,}", f"{dropped:,}"] if sources else ["", ""]
    score = [format_number(shared["new"]), f"{shared['records']:,}"] if shared else ["", ""]
    outcome = night["outcome"] + (", pinned" if is_pinned else ", current") * night["current"]
    return [str(night["night"]), night["run"], _format_time(night["time"]), *volume, *score, outcome]


def _format_cost(night: "Night") -> list[str]:
    cells = [str(night["night"]), night["started_from"] or "base"]
    if cost := night["training"]:
        counts = cost["new_records"], cost["replayed_records"], cost["tokens"]
        cells += [*("" if count is None else f"{count:,}" for count in counts), f"{cost['seconds'] / 60:.1f}"]
    return cells


def _format_time(time: str) -> str:
    return time[:16].replace("T", " ")
