"""Runs a kind's own stages, and gives them a cache."""

from collections import Counter
from collections.abc import Callable

from msgspec import Struct, structs

from headrace.plugin import Stage
from headrace.shards.parts import Listing, Part
from headrace.steps.runner import NotCachedError
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace


def stages(workspace: Workspace, parts: str) -> list[Stage]:
    listing, source = workspace.listing(parts)
    kind = workspace.job.kinds[source.kind]
    return kind.plugin.stages(kind.settings, kind.plugin.Options.model_validate(source.options), listing)


def stage(workspace: Workspace, parts: str, which: Stage) -> str:
    listing = workspace.listing(parts)[0]
    try:
        return workspace.store.put_value(which.run(workspace, listing))
    except NotCachedError:
        assert workspace.missing is not None
        workspace.missing |= {which.name: len(listing.parts)} if listing.parts else {}
        raise


class StageOutput(Struct):
    """What a stage made of a source."""

    data: list[str] | None = None
    """For each part, its new data."""
    parts: list[Part] | None = None
    """Or new parts in their place."""
    notes: dict[str, int] = {}
    tables: dict[str, list[str]] = {}


def run_cached(
    workspace: Workspace, listing: Listing, settings: object, build: Callable[[], StageOutput]
) -> Listing:
    """`settings` is all that decides the outcome, besides the content of the parts and tables."""
    store = workspace.store
    code = workspace.job.kinds[workspace.job.sources[listing.source].kind].code
    key = digest_value(
        "stage", code, settings, [(p.data, p.record_index) for p in listing.parts], listing.tables
    )
    outcome = store.cache_get(key, StageOutput)
    if outcome is None or not all(map(store.has, _files(outcome))):
        if workspace.missing is not None:
            raise NotCachedError
        outcome = build()
        store.cache_put(key, outcome)
    workspace.used.update(_files(outcome))
    parts = listing.parts if outcome.parts is None else outcome.parts
    if outcome.data is not None:
        parts = [structs.replace(part, data=data) for part, data in zip(parts, outcome.data, strict=True)]
    notes = dict(Counter(listing.notes) + Counter(outcome.notes))
    return structs.replace(listing, parts=parts, notes=notes, tables=listing.tables | outcome.tables)


def _files(outcome: StageOutput) -> list[str]:
    tables = [name for names in outcome.tables.values() for name in names]
    return [*(outcome.data or []), *(part.data for part in outcome.parts or []), *tables]
