"""The `convert` task: from records to samples."""

from headrace.orchestration.task import source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.convert import Convert
from headrace.steps.runner import run_step
from headrace.workspace import Workspace


@task("convert", subject=source_name)
def convert(workspace: Workspace, records: ListingRef) -> ListingRef:
    """Turn one source's records into samples, reusing the parts that are cached."""
    listing, source = workspace.load_listing(records)
    step = Convert(workspace.job.kinds[source.kind], workspace.recipes[source.kind], source.options)
    return workspace.save_listing(run_step(workspace, step, listing))
