"""`headrace trace JOB`: from a training step to its records, or from a record to its steps."""

import json
from typing import TYPE_CHECKING, Annotated, NotRequired, TextIO, TypedDict

from cyclopts import ArgumentCollection, Group, Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFile, JobFlags, Stdout
from headrace.strings.references import conceal

if TYPE_CHECKING:
    from headrace.reports.trace import Fate
    from headrace.workspace import Workspace

_MAX_STEPS_SHOWN = 20
_FATES: dict[str | None, str] = {
    "not reached": "kept, but no step reached it",
    "not replayed": "learnt by an earlier run, and not replayed in this one",
}


class TracedRecord(TypedDict):
    """A record and its source. `--record` adds the other keys of `headrace.reports.trace.RecordOutcome`."""

    source: str
    record: str
    fate: NotRequired["Fate"]
    steps: NotRequired[list[int]]
    reason: NotRequired[str]
    detail: NotRequired[str]


class TraceResult(TypedDict):
    """The result of `headrace trace`."""

    run: str | None
    """The run's id, or None if nothing has been trained and the steps are only planned."""
    step: NotRequired[int]
    records: list[TracedRecord]


def _require_exactly_one(arguments: ArgumentCollection) -> None:
    if sum(argument.has_tokens for argument in arguments) != 1:
        raise ValueError("Give exactly one of --step and --record.")


_STEP_OR_RECORD = Group(validator=_require_exactly_one)


def trace(
    job: JobFile,
    /,
    *,
    step: Annotated[
        int | None,
        POSITIVE,
        Parameter(group=_STEP_OR_RECORD, help="List the records of this step, counted from 1 as in the log."),
    ] = None,
    record: Annotated[
        str | None,
        Parameter(
            group=_STEP_OR_RECORD,
            metavar="FILE[:LINE]",
            help="Say what became of this record, or of FILE#ROW. A file alone gives all its records.",
        ),
    ] = None,
    run: Annotated[
        str | None, Parameter(metavar="RUN", help="The run's id or folder. Default: the newest run.")
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Print the records of a step, or what became of a record. It needs only read access to the store."""
    with flags.open_workspace(job, protect_from_gc=False) as workspace:
        result = _trace(workspace, run, step, record)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, stdout)


def _trace(workspace: "Workspace", run_name: str | None, step: int | None, record: str | None) -> TraceResult:
    """Trace the named run, or else the unfinished one, the newest one, or the last preparation's plan."""
    import msgspec

    from headrace.reports.trace import trace_record, trace_step
    from headrace.runs.history import history_of
    from headrace.runs.lineage import iter_segments, plan_segment
    from headrace.runs.unfinished import UnfinishedRun, find_last_manifest

    job, store, history = workspace.job, workspace.store, history_of(workspace)
    finished = history.runs()
    newest = finished[-1].run if finished else None
    unfinished = UnfinishedRun(workspace).run_id()
    # The history lists only finished runs, so it cannot find the unfinished one.
    run = history.find(run_name) if run_name and run_name != unfinished else (unfinished or newest)
    if run:
        segments = list(iter_segments(store, run))
    else:
        segments = [plan_segment(find_last_manifest(workspace), job.training, job.seed)]
    if step:
        records = [
            TracedRecord(source=source, record=origin) for source, origin in trace_step(segments, step)
        ]
        return {"run": run, "step": step, "records": records}
    outcomes = trace_record(store, segments, conceal(str(record)), job.folder)
    return {"run": run, "records": msgspec.to_builtins(outcomes)}


def _print_result(result: TraceResult, stdout: TextIO) -> None:
    from headrace.strings.escape import escape_control_chars

    run = result["run"]
    lines = [f"Run {run}" if run else "Nothing has been trained, so these steps are planned."]
    for record in result["records"]:
        fields = record["record"], _describe_outcome(record), record.get("reason"), record.get("detail")
        lines.append(": ".join(filter(None, fields)))
    print(escape_control_chars("\n".join(lines)), file=stdout)


def _describe_outcome(record: TracedRecord) -> str | None:
    if steps := record.get("steps"):
        numbers = ", ".join(map(str, steps[:_MAX_STEPS_SHOWN]))
        if len(steps) > _MAX_STEPS_SHOWN:
            numbers += f" and {len(steps) - _MAX_STEPS_SHOWN:,} more"
        return f"trained in steps {numbers}" if len(steps) > 1 else f"trained in step {numbers}"
    outcome = record.get("fate")
    return _FATES.get(outcome, outcome)
