"""The `examples` task: from a manifest to the prompts and references that `scorers` and exports need."""

from collections.abc import Sequence

import msgspec

from headrace.manifest import ManifestExamples, examples_path, find_validation
from headrace.orchestration.task import job_name, task
from headrace.runs.defaults import find_holdout
from headrace.shards.parts import ListingRef
from headrace.steps.examples import ListExamples
from headrace.steps.parse import Parse
from headrace.steps.runner import run_step
from headrace.store.paths import StorePath, write_file
from headrace.workspace import Workspace


@task("examples", subject=job_name)
def examples(workspace: Workspace, manifest: StorePath, shards: Sequence[ListingRef]) -> None:
    """List the examples of each source, reusing the parts that are cached, and save them beside the manifest.

    They are not in the manifest itself, so that adding a scorer to a job retrains nothing.
    """
    job, parts = workspace.job, []
    for listing, source in map(workspace.load_listing, shards[: len(job.sources)]):
        kind, recipe = job.kinds[source.kind], workspace.recipes[source.kind]
        parse, holdout = Parse.for_source(job, source), find_holdout(workspace, source)
        step = ListExamples(kind, recipe, source.options, parse, holdout)
        parts.append([part.data for part in run_step(workspace, step, listing).parts])
    for path in filter(None, [manifest, find_validation(manifest)]):
        write_file(examples_path(path), msgspec.json.encode(ManifestExamples(parts)), durable=True)
