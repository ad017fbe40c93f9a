"""`headrace trace`: picks the run to explain, and asks it."""

import msgspec

from headrace.flows import order
from headrace.reports import lineage
from headrace.reports.results import Report
from headrace.reports.trace import trace_record, trace_step
from headrace.runs.run import UnfinishedRun
from headrace.workspace import Workspace


def trace(workspace: Workspace, run: str | None, step: int | None, record: str | None) -> Report:
    """Without `run`: the unfinished one, else the newest, else the steps that the last preparation plans."""
    job, store, history = workspace.job, workspace.store, workspace.history
    newest = next((each.run for each in reversed(history.runs())), None)
    unfinished = UnfinishedRun(workspace).run()
    run = history.find(run) if run and run != unfinished else unfinished or newest
    if run:
        stretches = list(lineage.run_segments(store, run))
    else:
        stretches = [lineage.plan_segment(order.last_manifest(workspace), job.training, job.seed)]
    if step:
        found = [{"source": source, "record": origin} for source, origin in trace_step(stretches, step)]
        return {"run": run, "step": step, "records": found}
    return {
        "run": run,
        "records": msgspec.to_builtins(trace_record(store, stretches, str(record), job.folder)),
    }
