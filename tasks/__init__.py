"""A retryable Prefect task for each function of `headrace.steps`."""

from headrace import steps
from headrace.tasks.shell import as_task

download = as_task(steps.download, about=lambda workspace, source, *_: workspace.job.sources[source].name)
parse, augment, convert, tokenize = (
    as_task(step, about=lambda workspace, parts: workspace.listing(parts)[1].name)
    for step in (steps.parse, steps.augment, steps.convert, steps.tokenize)
)
select = as_task(steps.select, about=lambda workspace, parts: workspace.job.name)
train = as_task(steps.train, about=lambda workspace, manifest: workspace.job.name)
evaluate = as_task(
    steps.evaluate,
    about=lambda workspace, manifest, model=None: model or workspace.job.model,
)
