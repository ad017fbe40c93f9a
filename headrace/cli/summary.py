"""Prints the results of the flows for people. With `--json`, the commands print them as JSON instead."""

import shlex
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from datetime import timedelta
from textwrap import shorten
from typing import TextIO

from rich.console import Console

from headrace.cli.console import create_console, create_table
from headrace.reports.night import describe_export, describe_outcome, describe_replay
from headrace.reports.queries import QueryChanges, find_query_changes, list_baselines
from headrace.reports.results import (
    AccountFigures,
    DataFigures,
    EvaluateResult,
    PrepareResult,
    RoundFigures,
    RunResult,
    ScoreFigures,
    SweepResult,
)
from headrace.runs.metrics import TrainingTotals
from headrace.scores import Metrics, list_confusions
from headrace.shards.unread import NOTE_PREFIX
from headrace.strings.escape import escape_control_chars

_MAX_CONFUSIONS_SHOWN = 5
_MAX_QUERIES_SHOWN = 3
_MAX_UNREAD_KEYS_SHOWN = 30


def print_prepare_result(result: PrepareResult, stdout: TextIO) -> None:
    """Print a table of the sources, then their drops and notes, and the manifest's path."""
    table = create_table("Source", "Read", "Kept", "Held out", "Dropped", "Tokens", "Trained", "Fill")
    sources = result["sources"]
    for name, figures in sources.items():
        table.add_row(escape_control_chars(name), *_format_figures(figures))
    if len(sources) > 1:
        table.add_row("all", *_format_figures(result))

    lines = []
    for name, figures in sources.items():
        if counts := format_drops_and_notes(figures):
            lines += [f"{name}:", *counts]
    lines += [f"Excluded: the {count:,} records of {name}." for name, count in result["excluded"].items()]
    if result["records"]["dropped"]:
        lines.append(f"Each drop, with its origin: {result['drops']}")
    parts = result["parts"]
    lines.append(
        f"Parts: {parts['built']:,} built, {parts['reused']:,} reused. Manifest: {result['manifest']}"
    )

    console = create_console(stdout)
    console.print(table)
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)


def print_run_result(result: RunResult, stdout: TextIO) -> None:
    """Print the preparation, the scores of the base, current and new model, and the verdict."""
    print_prepare_result(result, stdout)
    console = create_console(stdout)
    if rounds := result.get("rounds"):
        console.print(escape_control_chars(_format_rounds(rounds)), soft_wrap=True)
    metrics, comparison = result["metrics"], result["comparison"]
    columns = {"Before": metrics["before"], "After": metrics["after"]}
    baselines = list_baselines(metrics["after"])
    _print_metrics(baselines | columns, console, skipped=() if baselines else set(map(_name_row, comparison)))
    if comparison:
        table = create_table("Held out and unseen", "Records", "Base", "Current", "New")
        for row in comparison:
            scores = map(format_number, (row["records"], row["base"], row["current"], row["new"]))
            table.add_row(escape_control_chars(_name_row(row)), *scores)
        console.print(table)
    _print_confusions(metrics["after"], console)
    _print_query_changes(find_query_changes(metrics), console)

    steps = result["steps"]
    outcome = f"Current model: {result['current']}" if result["promoted"] else "It is not promoted."
    if result["gate"] or not result["promoted"]:
        outcome = f"{result['verdict']} {outcome}"
    lines = [
        *[f"{describe_outcome(result)} That run's result follows."] * (result["outcome"] == "unchanged"),
        _format_training(result["training"]),
        f"Model after {steps:,} {pluralize('step', steps)}: {result['model']}",
        outcome,
    ]
    lines += [f"Data alarm: {warning}" for warning in result["warnings"]]
    lines += result["notices"]
    lines += filter(None, [metrics["after"].get("caveat")])
    lines += map(describe_export, result["exports"])
    if result["report"]:
        lines.append(f"Report: {result['report']}")
    if result["history"]:
        lines.append(f"History: {result['history']}")
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)


def print_evaluate_result(result: EvaluateResult, stdout: TextIO) -> None:
    console = create_console(stdout)
    _print_metrics(list_baselines(result["metrics"]) | {"Value": result["metrics"]}, console)
    if caveat := result["metrics"].get("caveat"):
        console.print(caveat, soft_wrap=True)
    _print_confusions(result["metrics"], console)


def print_sweep_result(result: SweepResult, common: Sequence[str], stdout: TextIO) -> None:
    """Print the variants, best first, and how to run the best. `common` has the overrides that all share."""
    names = list(dict.fromkeys([result["metric"], "loss"]))
    best = result["variants"][0]
    names = [name for name in names if name in best["metrics"]]
    table = create_table("On the validation split", *map(escape_control_chars, names), "Steps", "Run")
    for variant in result["variants"]:
        cells = [format_number(variant["metrics"].get(name)) for name in names]
        run = variant["model"].split("/")[-2] if variant["model"] else "failed"
        table.add_row(
            escape_control_chars(" ".join(variant["settings"])), *cells, format_number(variant["steps"]), run
        )
    flags = " ".join(f"--set {shlex.quote(setting)}" for setting in (*common, *best["settings"]))
    lines = [f"{' '.join(each['settings'])}: {each['error']}" for each in result["variants"] if each["error"]]
    lines += [
        f"Best model: {best['model']}",
        f"Nothing is promoted. To ship the best, run the job with {flags}.",
    ]
    console = create_console(stdout)
    console.print(table)
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)


def format_drops_and_notes(figures: AccountFigures) -> list[str]:
    """Return a line for each drop reason, each note and the most frequent unread keys, after its count."""
    drops = {f"dropped: {reason}": count for reason, count in figures["records"]["dropped"].items()}
    unread = Counter(figures["unread_keys"])
    shown = {NOTE_PREFIX + path: count for path, count in unread.most_common(_MAX_UNREAD_KEYS_SHOWN)}
    lines = [f"{count:>9,}  {label}" for label, count in (drops | figures["notes"] | shown).items()]
    if unread:
        more = f"--json lists {len(unread) - len(shown):,} more. " if len(unread) > len(shown) else ""
        lines.append(f"{'':>9}  {more}To use a key, name it in `fields` or `where`. To hide it, in `ignore`.")
    return lines


def pluralize(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def _format_figures(figures: DataFigures) -> list[str]:
    """Return the numeric cells of one row in the table of sources."""
    records = figures["records"]
    counts = [records["read"], records["kept"], records["held_out"], sum(records["dropped"].values())]
    counts += [figures["tokens"], figures["trained_tokens"]]
    fill = "" if figures["fill"] is None else f"{figures['fill']:.1%}"
    return [*(f"{count:,}" for count in counts), fill]


def _format_rounds(rounds: RoundFigures) -> str:
    records = rounds["records"]
    heading = f"In {rounds['count']:,} rounds, {records['kept']:,} of {records['read']:,} rollouts were kept"
    counts = format_drops_and_notes(rounds)
    return "\n".join([f"{heading}:", *counts]) if counts else f"{heading}."


def _format_training(totals: TrainingTotals) -> str:
    line = (
        f"Trained on {totals['tokens']:,} tokens in {timedelta(seconds=round(totals['seconds']))}, "
        f"of which {totals['data_wait']:.2%} was spent waiting for data."
    )
    if saved := totals["tokens"] - totals["computed_tokens"]:
        line += f" Shared prefixes saved {saved / totals['tokens']:.0%} of the tokens from being computed."
    return line + describe_replay(totals)


def _name_row(row: ScoreFigures) -> str:
    return f"{row['source']}: {row['metric']}" if row["source"] else row["metric"]


def _print_metrics(columns: Mapping[str, Metrics], console: Console, skipped: Container[str] = ()) -> None:
    """Print a table with a row for each metric and a column for each evaluation, and where details are."""
    flat_columns = [_flatten_metrics(metrics) for metrics in columns.values()]
    table = create_table("Held out", *columns)
    for name in dict.fromkeys(name for column in reversed(flat_columns) for name in column):
        if name not in skipped:
            cells = [format_number(column[name]) if name in column else "" for column in flat_columns]
            table.add_row(escape_control_chars(name), *cells)
    console.print(table)
    for title, metrics in columns.items():
        if "files" in metrics:
            label = f"Details ({title.lower()})" if "After" in columns else "Details"
            console.print(f"{label}: {metrics['files']}", soft_wrap=True)


def _print_confusions(metrics: Metrics, console: Console) -> None:
    for title, rows in list_confusions(metrics).items():
        table = create_table(escape_control_chars(title), "Times")
        for row in rows[:_MAX_CONFUSIONS_SHOWN]:
            table.add_row(
                escape_control_chars(f"{row['reference']} -> {row['reply']!r}"), f"{row['count']:,}"
            )
        console.print(table)


def _print_query_changes(changes: QueryChanges | None, console: Console) -> None:
    for title, rows in {"Gained": changes.gained, "Lost": changes.lost}.items() if changes else ():
        table = create_table(f"{title} most in nDCG@10, of {len(rows):,}", "BM25", "Before", "After")
        for row in rows[:_MAX_QUERIES_SHOWN]:
            scores = map(format_number, (row.bm25, row.before, row.after))
            table.add_row(escape_control_chars(shorten(row.text, 100, placeholder=" ...")), *scores)
        if rows:
            console.print(table)


def _flatten_metrics(metrics: Metrics) -> dict[str, float | None]:
    """Return the numeric metrics. If there are several sources, add theirs as "SOURCE: NAME"."""
    flat = {name: value for name, value in metrics.items() if not isinstance(value, dict | list | str)}
    sources = metrics.get("sources", {})
    if len(sources) > 1:
        for source, source_metrics in sources.items():
            flat |= {f"{source}: {name}": value for name, value in _flatten_metrics(source_metrics).items()}
    return flat


def format_number(value: float | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.4f}" if abs(value) < 1e6 else f"{value:.3e}"
