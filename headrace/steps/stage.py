"""Stages: a kind's own work on all parts of a source at once. This module exports all that a stage needs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, structs

from headrace.job import Job
from headrace.runs.defaults import find_holdout_by
from headrace.shards.parts import Listing, ListingRef, Part
from headrace.steps.runner import DryRun, NotCachedError, PartContext, Step, run_always, run_step
from headrace.steps.tokenize import TOKENIZER_MISMATCH, Tokenize, run_with_fallback
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace

__all__ = [
    "TOKENIZER_MISMATCH",
    "HasStages",
    "Job",
    "JointStage",
    "NotCachedError",
    "PartContext",
    "Stage",
    "StageOutput",
    "Step",
    "Tokenize",
    "Workspace",
    "find_holdout_by",
    "run_always",
    "run_cached",
    "run_step",
    "run_with_fallback",
]

Position = Literal["qrels", "parse", "augment", "tokenize"]
"""The steps before which a stage can run, and `qrels` for one that is that task."""


@dataclass(frozen=True)
class Stage:
    """A function that needs all parts of a source, such as mining hard negatives.

    The stage that joins a collection's tables into records runs in the `qrels` task. Any other runs as a task
    of its own name.
    """

    name: str
    before: Position
    run: Callable[[Workspace, Listing], Listing]
    changes_identities: bool = False
    """Whether it gives records other identities than parsing did."""


@dataclass(frozen=True)
class JointStage:
    """A function that needs the parsed records of all sources, as matching questions to documents does."""

    name: str
    run: Callable[[Workspace, list[Listing]], list[Listing]]


class HasStages(ABC):
    """The mixin for a built-in kind that adds stages to the pipeline."""

    @classmethod
    @abstractmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        """Return the stages that a source needs, in order. The engine calls this at each `Position`."""

    @classmethod
    def joint_stage(cls, job: Job) -> JointStage | None:
        """Return the stage that the job's sources go through together, right after `parse`."""
        return None


def find_stages(workspace: Workspace, parts: ListingRef, before: Position) -> list[Stage]:
    """Return the stages that the source's kind runs before the given step."""
    listing, source = workspace.load_listing(parts)
    kind = workspace.job.kinds[source.kind]
    plugin = kind.plugin
    options = plugin.Options.model_validate(source.options)
    stages = plugin.stages(kind.settings, options, listing) if issubclass(plugin, HasStages) else []
    return [stage for stage in stages if stage.before == before]


def run_stage(workspace: Workspace, stage: Stage, parts: ListingRef) -> ListingRef:
    """Run one stage on a source's parts. In a dry run, a stage that is not cached counts all of them."""
    listing, _ = workspace.load_listing(parts)
    try:
        return workspace.save_listing(stage.run(workspace, listing))
    except NotCachedError:
        assert isinstance(workspace, DryRun)
        workspace.count_missing(stage.name, len(listing.parts))
        raise


class StageOutput(Struct):
    """The result of a stage for one source, as `run_cached` stores it. All strings are object digests."""

    data: list[str] | None = None
    """The new data of each part, or None to leave the data as it is."""
    parts: list[Part] | None = None
    """The parts that replace all of the source's, or None to keep those."""
    notes: dict[str, int] = {}
    """Counts to add to the source's notes."""
    tables: dict[str, list[str]] = {}
    """By name, the Arrow files to add to `Listing.tables`."""
    record_indexes: list[str] | None = None
    """The new record index of each part, or None to leave them as they are."""


def run_cached(
    workspace: Workspace, listing: Listing, settings: object, build: Callable[[], StageOutput]
) -> Listing:
    """Apply a stage's output to the listing, and call `build` for it only if it is not cached.

    `settings` must hold all that decides the output, besides the kind's code and the content of the listing's
    parts and tables. In a dry run, a cache miss raises `NotCachedError`.
    """
    store = workspace.store
    code = workspace.job.kinds[workspace.job.sources[listing.source].kind].code
    part_digests = [(part.data, part.record_index) for part in listing.parts]
    key = digest_value("stage", code, settings, part_digests, listing.tables)
    output = store.cache_get(key, StageOutput)
    if output is None or not all(map(store.has, _list_objects(output))):
        if isinstance(workspace, DryRun):
            raise NotCachedError
        output = build()
        store.cache_put(key, output)
    workspace.used_objects.update(_list_objects(output))
    parts = listing.parts if output.parts is None else output.parts
    if output.data is not None:
        parts = [structs.replace(part, data=data) for part, data in zip(parts, output.data, strict=True)]
    if output.record_indexes is not None:
        indexes = zip(parts, output.record_indexes, strict=True)
        parts = [structs.replace(part, record_index=index) for part, index in indexes]
    notes = dict(Counter(listing.notes) + Counter(output.notes))
    return structs.replace(listing, parts=parts, notes=notes, tables=listing.tables | output.tables)


def _list_objects(output: StageOutput) -> list[str]:
    """Return the digests of the objects that a stage's output refers to."""
    tables = [digest for digests in output.tables.values() for digest in digests]
    return [
        *(output.data or []),
        *(output.record_indexes or []),
        *(part.data for part in output.parts or []),
        *tables,
    ]
