"""The `parse` task: from raw parts to validated records."""

from headrace.orchestration.task import source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.parse import Parse
from headrace.steps.runner import run_step
from headrace.tasks.qrels import needs_join, qrels
from headrace.tasks.stage import run_stages
from headrace.workspace import Workspace


@task("parse", subject=source_name)
def parse(workspace: Workspace, raw: ListingRef) -> ListingRef:
    """Read, convert and validate one source's raw records. Cached parts are reused."""
    listing, source = workspace.load_listing(raw)
    return workspace.save_listing(run_step(workspace, Parse.for_source(workspace.job, source), listing))


def join_and_parse(workspace: Workspace, raw: ListingRef) -> ListingRef:
    """Run `parse` on one source, after the tasks that its kind needs first."""
    if needs_join(workspace, raw):
        raw = qrels(workspace, raw)
    return parse(workspace, run_stages(workspace, raw, before="parse"))
