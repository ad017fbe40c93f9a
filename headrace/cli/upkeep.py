"""`headrace status`, `promote` and `gc`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import TextIO

from headrace.cli.status import status as find_status
from headrace.cli.summary import Report, new_table, plain_console, show
from headrace.errors import JobError
from headrace.job.file import load_job
from headrace.runs.gc import collect_garbage
from headrace.runs.history import history_of
from headrace.store import Store
from headrace.store.paths import hold_lock, to_store_path
from headrace.strings.escape import escape_control_chars
from headrace.workspace import open_workspace

_TRAINING = {
    "start": "A run would train.",
    "continue": "A run would first finish the unfinished one.",
    "maybe": "Only test data has changed. A run would train if that takes records from training.",
    "fail": "A run on this machine would fail.",
    "nothing": "A run would train nothing.",
}
_FILES = 10


def status(arguments: Namespace, output: TextIO) -> None:
    with open_workspace(arguments.job, arguments.store, arguments.set, 1) as workspace:
        report, objective = find_status(workspace), workspace.job.objective
        metrics = list(objective.plugin.metrics(objective.settings))[:2]
    show(arguments, output, report, lambda: _write_status(report, metrics, output))


def _write_status(report: Report, metrics: list[str], output: TextIO) -> None:
    lines = [] if report["prepared"] else ["This job has not been prepared in this store."]
    lines += ["Changed since the last preparation:"] * bool(report["settings"]) + [
        f"  {each}" for each in report["settings"]
    ]
    for name, source in report["sources"].items():
        steps = ", ".join(f"{count:,} from {step} on" for step, count in source["would_build"].items())
        parts = f"{source['parts']:,} part{'s' * (source['parts'] != 1)}"
        lines.append(f"{name}: of {parts}, a run would build {steps or 'none'}.")
        lines += [f"  {change}: {file}" for file, change in list(source["files"].items())[:_FILES]]
        lines += [f"  and {len(source['files']) - _FILES:,} more files"] * (len(source["files"]) > _FILES)
    lines += [f"{name} cannot be read: {cause}" for name, cause in report["unreadable"].items()]
    lines.append(_TRAINING[report["training"]])
    lines += [f"  {each}" for each in report["settings_since_last_run"] if each not in report["settings"]]
    console = plain_console(output)
    console.print(escape_control_chars("\n".join(lines)), soft_wrap=True)
    if report["runs"]:
        table = new_table("Run", "Finished (UTC)", "Steps", *metrics, "Outcome")
        for run in report["runs"]:
            scores = (run["metrics"]["after"].get(name) for name in metrics)
            outcome = "current" if run["current"] else "promoted" if run["promoted"] else "refused"
            cells = ["none" if each is None else f"{each:.4f}" for each in scores]
            table.add_row(
                run["run"],
                run["time"][:16].replace("T", " "),
                f"{run['steps']:,}",
                *cells,
                outcome + ", freed" * (not run["model"]),
            )
        console.print(table)
    if report["current"]:
        console.print(f"Current model: {report['current']}", soft_wrap=True)


def promote(arguments: Namespace, output: TextIO) -> None:
    with open_workspace(arguments.job, arguments.store, arguments.set) as workspace:
        history = history_of(workspace)
        with hold_lock(history.folder / "promotion.lock"):
            run = history.find(arguments.run) if arguments.run else history.previous()
            if run is None:
                raise JobError(
                    "No model was current before this one. `headrace status` lists the runs to name."
                )
            if not history.model(run).exists():
                raise JobError(f"The model of the run {run} has been freed by `headrace gc`.")
            history.promote(run, "hand" if arguments.run else "going back")
    result = {"run": run, "current": str(history.link)}
    print(
        json.dumps(result) if arguments.json else f"{history.link} is now the model of {run}.",
        file=output,
    )


def gc(arguments: Namespace, output: TextIO) -> None:
    beside = load_job(arguments.job, arguments.set).folder if arguments.job else Path.cwd()
    root = to_store_path(arguments.store or beside / ".headrace")
    if not (root / "objects").is_dir():
        raise JobError(f"{root} is not a store. Name a job, or the store with --store.")
    freed = collect_garbage(Store.at(root), arguments.keep, dry=arguments.dry_run)
    if arguments.json:
        sizes = {"bytes": freed.size.total(), "files": freed.files.total(), "bytes_by_type": freed.size}
        print(json.dumps({"dry_run": arguments.dry_run, **sizes, "runs": freed.runs}), file=output)
        return
    for what, size in freed.size.most_common():
        print(f"{size / 2**20:>12,.1f} MiB  {what} ({freed.files[what]:,} files)", file=output)
    print(*(f"Run {run}" for run in freed.runs), sep="\n", end="\n" * bool(freed.runs), file=output)
    print(
        f"{'Would free' if arguments.dry_run else 'Freed'} {freed.size.total() / 2**20:,.1f} MiB.",
        file=output,
    )
