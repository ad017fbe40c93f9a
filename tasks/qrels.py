"""The `qrels` task: from a judged collection's tables to raw records."""

from headrace.orchestration.task import source_name, task
from headrace.shards.parts import ListingRef
from headrace.steps.stage import find_stages, run_stage
from headrace.workspace import Workspace


def needs_join(workspace: Workspace, raw: ListingRef) -> bool:
    """Return whether a source's parts are tables that must be joined before they can be parsed."""
    return bool(find_stages(workspace, raw, before="qrels"))


@task("qrels", subject=source_name)
def qrels(workspace: Workspace, raw: ListingRef) -> ListingRef:
    """Join queries, documents and relevance judgements into records of a query with its passages.

    The kind supplies the join as a stage: see plugins/retrieval/qrels.py.
    """
    for join in find_stages(workspace, raw, before="qrels"):
        raw = run_stage(workspace, join, raw)
    return raw
