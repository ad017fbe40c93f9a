"""The `select` task: from the shards of all sources to a manifest."""

from collections.abc import Sequence

from headrace.orchestration.task import job_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.select import PreparedData, select_samples
from headrace.workspace import Workspace


@task("select", subject=job_name)
def select(workspace: Workspace, shards: Sequence[ListingRef]) -> PreparedData:
    """Drop duplicates and contamination, split off the held-out samples, and publish the manifest.

    `shards` has one listing for each of `Job.inputs`, in order.
    """
    return select_samples(workspace, [workspace.load_listing(source)[0] for source in shards])
