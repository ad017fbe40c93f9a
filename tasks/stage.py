"""The tasks that run a kind's own stages, such as `images` or `mine`."""

from collections.abc import Sequence

from headrace.orchestration.task import job_name, source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.stage import HasStages, JointStage, Position, Stage, find_stages, run_stage
from headrace.workspace import Workspace


def _stage_name(workspace: Workspace, parts: ListingRef, which: Stage) -> str:
    return which.name


@task(_stage_name, subject=source_name)
def stage(workspace: Workspace, parts: ListingRef, which: Stage) -> ListingRef:
    """Run one stage on all parts of a source. The task takes the stage's name."""
    return run_stage(workspace, which, parts)


def run_stages(workspace: Workspace, parts: ListingRef, *, before: Position) -> ListingRef:
    """Run the stages that the source's kind adds at this position, such as fetching images."""
    for which in find_stages(workspace, parts, before):
        parts = stage(workspace, parts, which)
    return parts


def find_joint_stage(workspace: Workspace) -> JointStage | None:
    """Return the stage that needs all of the job's sources at once, if its kind has one."""
    plugin = workspace.job.kinds[workspace.job.kind].plugin
    return plugin.joint_stage(workspace.job) if issubclass(plugin, HasStages) else None


def _joint_stage_name(workspace: Workspace, sources: Sequence[ListingRef], which: JointStage) -> str:
    return which.name


@task(_joint_stage_name, subject=job_name)
def joint_stage(workspace: Workspace, sources: Sequence[ListingRef], which: JointStage) -> list[ListingRef]:
    """Run a stage on the parsed records of all sources, and return the sources in the same order."""
    listings = [workspace.load_listing(records)[0] for records in sources]
    return [workspace.save_listing(listing) for listing in which.run(workspace, listings)]
