"""`headrace export JOB`: the job's current model, delivered now."""

import json

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout
from headrace.errors import JobError


def export(job: JobFile, /, *, flags: JobFlags = NO_FLAGS, stdout: Stdout) -> None:
    """Run every entry of the job's `export` on its current model, and print an `ExportResult`."""
    from headrace.cli.delivery import finish_exports
    from headrace.cli.flow_setup import flow_parameters, set_up_flow
    from headrace.flows.export import export_job
    from headrace.reports.results import ExportResult
    from headrace.runs.history import history_of

    with flags.open_workspace(job) as workspace:
        if not workspace.job.exports:
            raise JobError(
                f"{job} has no `export`. Add one, such as `export: [{{use: copy, path: serving}}]`."
            )
        if not history_of(workspace).current:
            raise JobError(f"The job '{workspace.job.name}' has no current model in {workspace.store.root}.")
        with set_up_flow(workspace, flags, needs_sources=False):
            if flags.direct:
                result = ExportResult(exports=export_job(workspace, repeat=True))
            else:
                from headrace.flows import pipeline

                result = pipeline.export(**flow_parameters(job, workspace, flags))
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    finish_exports(result["exports"], None if flags.as_json else stdout)
