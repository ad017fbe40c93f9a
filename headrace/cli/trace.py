"""`headrace trace`: picks the run to explain, and asks it."""

import msgspec

from headrace.cli.summary import Report
from headrace.reports import lineage
from headrace.reports.trace import trace_record, trace_step
from headrace.runs.history import history_of
from headrace.runs.run import UnfinishedRun, last_manifest
from headrace.workspace import Workspace


def trace(workspace: Workspace, run: str | None, step: int | None, record: str | None) -> Report:
    """Without `run`: the unfinished one, else the newest, else the steps that the last preparation plans."""
    job, store, history = workspace.job, workspace.store, history_of(workspace)
    newest = next((each.run for each in reversed(history.runs())), None)
    unfinished = UnfinishedRun(workspace).run()
    run = history.find(run) if run and run != unfinished else unfinished or newest
    if run:
        stretches = list(lineage.run_segments(store, run))
    else:
        stretches = [lineage.plan_segment(last_manifest(workspace), job.training, job.seed)]
    if step:
        found = [{"source": source, "record": origin} for source, origin in trace_step(stretches, step)]
        return {"run": run, "step": step, "records": found}
    return {
        "run": run,
        "records": msgspec.to_builtins(trace_record(store, stretches, str(record), job.folder)),
    }
