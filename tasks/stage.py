"""The task that runs a kind's own stage on one source, such as `images` or `mine`."""

from headrace.orchestration.task import source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.stage import Position, Stage, find_stages, run_stage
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
