"""The `export` task: from a job's current model to one place where it is served."""

from headrace.job.exports import JobExport
from headrace.orchestration.task import task
from headrace.plugin.exporter import Exported, Release
from headrace.workspace import Workspace


def _export_name(workspace: Workspace, entry: JobExport, *_: object) -> str:
    return entry.name


@task("export", subject=_export_name)
def export(workspace: Workspace, entry: JobExport, release: Release) -> Exported:
    """Run one entry of the job's `export`."""
    workspace.job.check_references(in_export=workspace.job.exports.index(entry))
    exporter = entry.ref.create()
    if not exporter.converts:  # that checks the trained model itself, so a rollback needs no base model
        exporter.check(workspace.job)
    result = exporter.export(release)
    return result if isinstance(result, Exported) else Exported(str(result))
