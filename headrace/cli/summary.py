"""The summaries that commands print for people."""

import json
import shlex
from argparse import Namespace
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from textwrap import indent
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from headrace.runs.metrics import TrainingTotals
from headrace.strings.escape import escape_control_chars

Report = Mapping[str, Any]

_STEPS = 20


def training_line(totals: TrainingTotals) -> str:
    line = (
        f"Trained on {totals['tokens']:,} tokens in {timedelta(seconds=round(totals['seconds']))}, "
        f"of which {totals['data_wait']:.2%} was spent waiting for data."
    )
    if saved := totals["tokens"] - totals["computed_tokens"]:
        line += f" Shared prefixes saved {saved / totals['tokens']:.0%} of the tokens from being computed."
    return line


def show(arguments: Namespace, output: TextIO, report: Report, for_people: Callable[[], None]) -> None:
    if arguments.json:
        print(json.dumps(report), file=output)
    else:
        for_people()


def write_report(report: Report, output: TextIO) -> None:
    console = plain_console(output)
    if "manifest" in report:
        _write_preparation(report, console)
    if "rounds" in report:
        rounds, records = report["rounds"], report["rounds"]["records"]
        head = f"In {rounds['count']:,} rounds, {records['kept']:,} of {records['read']:,} records were kept"
        console.print(
            escape_control_chars(
                "\n".join([head + ":", *_counts(rounds)] if _counts(rounds) else [head + "."])
            ),
            soft_wrap=True,
        )
    if "model" in report:
        _write_metrics(report["metrics"], console)
        console.print(training_line(report["training"]), soft_wrap=True)
        console.print(
            f"Model after {report['steps']:,} step{'s' * (report['steps'] != 1)}: {report['model']}",
            soft_wrap=True,
        )
        outcome = f"Current model: {report['current']}" if report["promoted"] else "It is not promoted."
        console.print(
            f"{report['verdict']} {outcome}" if report["gate"] or not report["promoted"] else outcome,
            soft_wrap=True,
        )
        if report["report"]:
            console.print(f"Report: {report['report']}", soft_wrap=True)
    elif "metrics" in report:
        _write_metrics({"value": report["metrics"]}, console)


def write_draft(report: Report, file: Path, output: TextIO) -> None:
    records, job = report["records"], shlex.quote(str(file))
    lines = [f"Wrote {file}:", "", indent(file.read_text("utf-8"), "  ")]
    lines.append("Of {read:,} records, it trains on {kept:,} and holds out {held_out:,}.".format(**records))
    lines += [*_counts(report), *report["remarks"], f"Next: headrace inspect {job}, and headrace run {job}"]
    print(escape_control_chars("\n".join(lines)), file=output)


def write_trace(report: Report, output: TextIO) -> None:
    lines = [
        f"Run {report['run']}" if report["run"] else "Nothing has been trained, so these steps are planned."
    ]
    for each in report["records"]:
        fate = each.get("fate", "")
        if steps := each.get("steps"):
            more = f" and {len(steps) - _STEPS:,} more" * (len(steps) > _STEPS)
            fate = f"trained in step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:_STEPS]))}{more}"
        elif fate == "not reached":
            fate = "kept, but no step reached it"
        lines.append(": ".join(filter(None, (each["record"], fate, each.get("reason"), each.get("detail")))))
    print(escape_control_chars("\n".join(lines)), file=output)


def write_plugins(plugins: Mapping[str, Mapping[str, str]], output: TextIO) -> None:
    table = Table("Type", "Name", "Description", box=box.SIMPLE_HEAD)
    for group, described in plugins.items():
        for name, description in described.items():
            table.add_row(group, name, description)
    plain_console(output).print(table)


def plain_console(output: TextIO) -> Console:
    return Console(
        file=output, markup=False, highlight=False, emoji=False, width=None if output.isatty() else 160
    )


def new_table(first: str, *numeric: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for name in numeric:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _write_preparation(report: Report, console: Console) -> None:
    table = new_table("Source", "Read", "Kept", "Held out", "Dropped", "Tokens", "Trained", "Fill")
    sources = report["sources"]
    for name, each in [*sources.items(), *([("all", report)] if len(sources) > 1 else [])]:
        records = each["records"]
        counts = records["read"], records["kept"], records["held_out"], sum(records["dropped"].values())
        fill = "" if each["fill"] is None else f"{each['fill']:.1%}"
        table.add_row(
            escape_control_chars(name),
            *(f"{n:,}" for n in (*counts, each["tokens"], each["trained_tokens"])),
            fill,
        )
    console.print(table)

    lines = []
    for name, each in sources.items():
        lines += [f"{name}:", *_counts(each)] if _counts(each) else []
    lines += [f"Excluded: the {count:,} records of {name}." for name, count in report["excluded"].items()]
    if report["records"]["dropped"]:
        lines.append(f"Each drop, with its origin: {report['drops']}")
    parts = report["parts"]
    lines.append(
        f"Parts: {parts['built']:,} built, {parts['reused']:,} reused. Manifest: {report['manifest']}"
    )
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)


def _counts(report: Report) -> list[str]:
    dropped = {f"dropped: {reason}": count for reason, count in report["records"]["dropped"].items()}
    return [f"{count:>9,}  {what}" for what, count in (dropped | report["notes"]).items()]


def _write_metrics(columns: Mapping[str, Mapping[str, Any]], console: Console) -> None:
    flat = [_flatten(metrics) for metrics in columns.values()]
    table = new_table("Held out", *(name.capitalize() for name in columns))
    for name in dict.fromkeys(name for each in flat for name in each):
        table.add_row(escape_control_chars(name), *(_number(each.get(name)) for each in flat))
    console.print(table)
    for name, metrics in columns.items():
        if "files" in metrics:
            console.print(f"Details{f' ({name})' * (len(columns) > 1)}: {metrics['files']}", soft_wrap=True)


def _flatten(metrics: Mapping[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in metrics.items() if not isinstance(value, dict | str)}
    sources = metrics.get("sources", {})
    for source, each in sources.items() if len(sources) > 1 else ():
        flat |= {f"{source}: {name}": value for name, value in _flatten(each).items()}
    return flat


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return format(value, "," if isinstance(value, int) else ",.4f" if abs(value) < 1e6 else ".3e")
