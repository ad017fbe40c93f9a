"""The `tokenize` task: from samples to shards."""

from headrace.orchestration.task import source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.tokenize import Tokenize, run_with_fallback
from headrace.workspace import Workspace


@task("tokenize", subject=source_name)
def tokenize(workspace: Workspace, samples: ListingRef) -> ListingRef:
    """Tokenize each part of one source into a shard, reusing the parts that are cached."""
    listing, source = workspace.load_listing(samples)
    step = Tokenize(workspace.job.kinds[source.kind], workspace.recipes[source.kind], source.options)
    return workspace.save_listing(run_with_fallback(workspace, step, listing))
