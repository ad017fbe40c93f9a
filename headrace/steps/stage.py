"""Stages: a kind's own work on all parts of a source at once. This module exports all that a stage needs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, structs

from headrace.shards.parts import Listing, ListingRef, Part
from headrace.steps.runner import DryRun, NotCachedError, PartContext, Step, run_step
from headrace.steps.tokenize import TOKENIZER_MISMATCH, Tokenize, run_with_fallback
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace

__all__ = [
    "TOKENIZER_MISMATCH",
    "HasStages",
    "PartContext",
    "Stage",
    "StageOutput",
    "Step",
    "Tokenize",
    "Workspace",
    "run_cached",
    "run_step",
    "run_with_fallback",
]

Position = Literal["parse", "augment", "tokenize"]
"""The steps before which a stage can run."""


@dataclass(frozen=True)
class Stage:
    """A function that needs all parts of a source, such as mining hard negatives.

    A stage before `parse` joins a source's tables into records, and runs in the `qrels` task. Any other runs
    as a task of its own name.
    """

    name: str
    before: Position
    run: Callable[[Workspace, Listing], Listing]


class HasStages:
    """The mixin for a built-in kind that adds stages to the pipeline."""

    @classmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        """Return the stages that a source needs, in order. It is asked anew at each `Position`."""
        raise NotImplementedError


def find_stages(workspace: Workspace, parts: ListingRef, before: Position) -> list[Stage]:
    """Return the stages that the source's kind wants to run before the given step."""
    listing, source = workspace.listing(parts)
    kind = workspace.job.kinds[source.kind]
    plugin, options = kind.plugin, kind.plugin.Options.model_validate(source.options)
    stages = plugin.stages(kind.settings, options, listing) if issubclass(plugin, HasStages) else []
    return [stage for stage in stages if stage.before == before]


def run_stage(workspace: Workspace, stage: Stage, parts: ListingRef) -> ListingRef:
    """Run one stage on a source's parts. In a dry run, a stage that is not cached counts all of them."""
    listing, _ = workspace.listing(parts)
    try:
        return workspace.save(stage.run(workspace, listing))
    except NotCachedError:
        assert isinstance(workspace, DryRun)
        workspace.count(stage.name, len(listing.parts))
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
        if isinstance(workspace, DryRun):
            raise NotCachedError
        outcome = build()
        store.cache_put(key, outcome)
    workspace.used_objects.update(_files(outcome))
    parts = listing.parts if outcome.parts is None else outcome.parts
    if outcome.data is not None:
        parts = [structs.replace(part, data=data) for part, data in zip(parts, outcome.data, strict=True)]
    notes = dict(Counter(listing.notes) + Counter(outcome.notes))
    return structs.replace(listing, parts=parts, notes=notes, tables=listing.tables | outcome.tables)


def _files(outcome: StageOutput) -> list[str]:
    tables = [name for names in outcome.tables.values() for name in names]
    return [*(outcome.data or []), *(part.data for part in outcome.parts or []), *tables]
