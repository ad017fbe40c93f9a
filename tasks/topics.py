"""The `topics` task: finds what each conversation of a job is about."""

from collections.abc import Sequence

from headrace.orchestration.task import job_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.topics import assign_topics
from headrace.workspace import Workspace


def has_conversations(workspace: Workspace, records: ListingRef) -> bool:
    """Return whether a source is one whose topics this task finds."""
    _, source = workspace.load_listing(records)
    return source.role != "exclude" and workspace.job.kinds[source.kind].plugin.has_dialogue


@task("topics", subject=job_name)
def topics(workspace: Workspace, sources: Sequence[ListingRef]) -> list[ListingRef]:
    """Give a topic to each parsed record of the sources that have conversations."""
    listings = [workspace.load_listing(records)[0] for records in sources]
    return [workspace.save_listing(listing) for listing in assign_topics(workspace, listings)]
