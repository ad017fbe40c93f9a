"""The task that runs a kind's own stage on all sources at once."""

from collections.abc import Sequence

from headrace.orchestration.task import job_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.stage import HasStages, JointStage
from headrace.workspace import Workspace


def find_joint_stage(workspace: Workspace) -> JointStage | None:
    """Return the stage that needs all of the job's sources at once, if its kind has one."""
    plugin = workspace.job.kinds[workspace.job.kind].plugin
    return plugin.joint_stage(workspace.job) if issubclass(plugin, HasStages) else None


def _stage_name(workspace: Workspace, sources: Sequence[ListingRef], which: JointStage) -> str:
    return which.name


@task(_stage_name, subject=job_name)
def joint_stage(workspace: Workspace, sources: Sequence[ListingRef], which: JointStage) -> list[ListingRef]:
    """Run a stage on the parsed records of all sources, and return the sources in the same order."""
    listings = [workspace.load_listing(records)[0] for records in sources]
    return [workspace.save_listing(listing) for listing in which.run(workspace, listings)]
