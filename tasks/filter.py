"""The `filter` task: from records to the records that the job's filters leave."""

from headrace.orchestration.task import source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.filter import ApplyFilters
from headrace.steps.runner import run_step
from headrace.workspace import Workspace


@task("filter", subject=source_name)
def filter(workspace: Workspace, records: ListingRef) -> ListingRef:
    """Apply the job's filters to one source's records, reusing the parts that are cached."""
    listing, source = workspace.load_listing(records)
    step = ApplyFilters(workspace.job.kinds[source.kind], workspace.job.record_filters)
    return workspace.save_listing(run_step(workspace, step, listing))
