"""The `augment` task: from records to augmented records."""

from headrace.orchestration.task import source_name, task
from headrace.runs.defaults import find_holdout
from headrace.shards.parts import ListingRef
from headrace.shards.topics import Holdout
from headrace.steps.augment import Augment
from headrace.steps.runner import run_step
from headrace.workspace import Workspace


@task("augment", subject=source_name)
def augment(workspace: Workspace, records: ListingRef) -> ListingRef:
    """Apply the job's augmenters to one source's records, reusing the parts that are cached."""
    job = workspace.job
    listing, source = workspace.load_listing(records)
    # Only random augmenters depend on the seed and the split, so otherwise both stay out of the cache key.
    is_random = any(augmentation.is_random for augmentation in job.augment)
    seed, holdout = (job.seed, find_holdout(workspace, source)) if is_random else (0, Holdout(0.0, False))
    step = Augment(job.kinds[source.kind], job.augment, seed, holdout)
    return workspace.save_listing(run_step(workspace, step, listing))
