"""The cached step runner: reuses the parts that the store has, and builds the others in the pool.

A part's cache key covers the step's name, version and settings, and the digests of the part's data and record
index. It holds no path or time, so new data rebuilds only the parts that it changes.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct, structs

from headrace import progress
from headrace.errors import Drop, HeadraceError, Invalid, JobError
from headrace.plugin import Notes
from headrace.shards.parts import DropEntry, Item, Listing, Part, RecordIndex, RowIndex
from headrace.shards.unread import limit_unread
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace

T = TypeVar("T")


class NotCachedError(Exception):
    """Ends a dry run at a stage whose result is not cached, since later steps depend on all of it."""


class DryRun(Workspace):
    """A workspace in which steps build nothing, and count the parts that they would have to build."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace.job, workspace.store, workspace.pool, workspace.recipes)
        self.would_build: dict[str, int] = {}
        """By step name, the number of parts for which that step is the first one that is not cached."""

    def count_missing(self, step_name: str, num_parts: int) -> None:
        if num_parts:
            self.would_build[step_name] = num_parts


class Rehearsal(Workspace):
    """A workspace in which steps cache what they build apart, so that a `DryRun` still misses it."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace.job, workspace.store, workspace.pool, workspace.recipes)


def dry_run(workspace: Workspace, tasks: Callable[[Workspace], T]) -> tuple[T | None, dict[str, int]]:
    """Call `tasks` without building anything. Return its result and `DryRun.would_build`.

    The result covers only the cached parts, and is None if a stage ended the dry run.
    """
    dry_workspace = DryRun(workspace)
    try:
        return tasks(dry_workspace), dry_workspace.would_build
    except NotCachedError:
        return None, dry_workspace.would_build


class CacheEntry(Struct):
    """The outputs of one step for one part. Each string is an object's digest, or empty if there is none.

    The entry is written after its objects, so a part whose build was interrupted has none and is built again.
    """

    data: str
    record_index: str = msgspec.field(name="ledger")
    drops: str
    notes: dict[str, int]
    rows: str
    word_hashes: str = msgspec.field(name="prose", default="")

    @property
    def digests(self) -> list[str]:
        """The objects that the entry refers to."""
        return list(filter(None, (self.data, self.record_index, self.drops, self.rows, self.word_hashes)))


@dataclass
class PartContext:
    """The argument of `Step.build`: the input part, and the outputs that the step adds besides its data."""

    store: Store
    part: Part
    notes: Notes = field(default_factory=Counter)
    """Counts of events such as truncation, by their description. They end up in the source's account."""
    drops: list[DropEntry] = field(default_factory=list)
    new_record_index: RecordIndex | None = None
    """Set by a step that reads raw records. Otherwise the part keeps its index."""
    rows: RowIndex | None = None
    """Set by a step whose output is a shard."""
    word_hashes: str = ""
    """The digest of new `WordHashes`. If it is left empty, the part keeps those that it has."""

    def items(self, value_type: Any) -> list[Item[Any]]:
        """Load the input part's records or samples, decoded as `value_type`."""
        return self.store.get_value(self.part.data, list[Item[value_type]])

    def record_index(self) -> RecordIndex:
        """Load the input part's record index."""
        return self.store.get_value(self.part.record_index, RecordIndex)

    def drop(self, record: int, cause: Drop) -> None:
        """Note that the record of that number, or one of its samples, is left out."""
        self.drops.append(DropEntry(record, cause.reason, cause.detail, isinstance(cause, Invalid)))

    def flat_map(self, items: list[Item[Any]], function: Callable[[Item[Any]], list[T]]) -> Iterator[Item[T]]:
        """Map each item to any number of new items of the same record.

        If `function` raises `Drop`, only that item is left out. Any other exception is raised again with the
        record's origin added.
        """
        for item in items:
            try:
                values = function(item)
            except Drop as drop:
                self.drop(item.record, drop)
                continue
            except JobError as error:
                raise JobError(f"{self.origin(item.record)}: {error}") from None
            except Exception as error:
                error.add_note(f"The record is {self.origin(item.record)}.")
                raise
            for value in values:
                yield Item(item.record, value)

    def origin(self, record: int) -> str:
        """Return where a record came from, such as `data.jsonl:12`. Each call loads the record index."""
        return self.record_index().origin(self.part.origins, record)


class Step(ABC):
    """A pure function from one part to another, which `run_step` caches and runs in parallel.

    A subclass sets `name`, and implements `settings` and `build`. An instance is pickled and sent to pool
    workers, so it should hold only plain values.
    """

    name: ClassVar[str]
    """Shown in progress bars and by `headrace status`. It is part of the cache key."""
    version: ClassVar[int] = 1
    """Raise it when a change to the code changes the output, so that cached parts are built again."""

    @abstractmethod
    def settings(self) -> object:
        """Return all that decides the output besides the part's content, as JSON-like values.

        The result goes into the cache key, so it must never hold a path, a time or a number of workers.
        """

    def inputs(self, part: Part) -> tuple[str, ...]:
        """Return the digests of the part's objects that the output depends on."""
        return part.data, part.record_index

    @abstractmethod
    def build(self, context: PartContext) -> str:
        """Process `context.part`, put the new data into the store, and return its digest."""


def run_step(workspace: Workspace, step: Step, listing: Listing) -> Listing:
    """Apply a step to every part of a source, and return the listing of the resulting parts.

    Parts with equal content are built once. A `DryRun` builds nothing, and returns only the cached parts.
    """
    store = workspace.store
    step_key = digest_value(step.name, step.version, step.settings())
    keys = [digest_value(step_key, *step.inputs(part)) for part in listing.parts]
    keyed_parts = list(zip(keys, listing.parts, strict=True))
    lookups = store.map(partial(_get_cached, store), keys)
    entries = {key: entry for key, entry in zip(keys, lookups, strict=True) if entry}
    missing = {key: part for key, part in keyed_parts if key not in entries}
    if isinstance(workspace, DryRun):
        workspace.count_missing(step.name, len(missing))
        return listing.with_parts(
            [
                _apply_entry(part, step, entries[key], is_built=False)
                for key, part in keyed_parts
                if key in entries
            ]
        )

    label = f"{step.name} {workspace.job.inputs[listing.source].name}"
    is_apart = isinstance(workspace, Rehearsal)
    calls = [
        (step, store, digest_value(key, "rehearsal") if is_apart else key, part)
        for key, part in missing.items()
    ]
    results = workspace.pool.map(_build_part, calls, label)
    with progress.open_bar(label, len(missing), "part") as bar:
        for result, key in zip(results, missing, strict=True):
            if isinstance(result, HeadraceError):
                workspace.pool.close()
                raise result
            entries[key] = result
            bar.update()
    workspace.used_objects.update(digest for entry in entries.values() for digest in entry.digests)
    return listing.with_parts(
        [_apply_entry(part, step, entries[key], is_built=key in missing) for key, part in keyed_parts]
    )


def run_always(workspace: Workspace, step: Step, listing: Listing) -> Listing:
    """Apply a step as `run_step` does, but even in a dry run. It is for cheap steps that change no data."""
    building = Workspace(workspace.job, workspace.store, workspace.pool)
    building.used_objects = workspace.used_objects
    return run_step(building, step, listing)


def _get_cached(store: Store, key: str) -> CacheEntry | None:
    """Return the cache entry for `key`, or None if the entry or one of its objects is missing."""
    entry = store.cache_get(key, CacheEntry)
    return entry if entry and all(map(store.has, entry.digests)) else None


def _build_part(step: Step, store: Store, key: str, part: Part) -> CacheEntry | HeadraceError:
    """Run a step on one part in a pool worker, and cache the outputs."""
    # When a Ray node is lost, its whole group of calls is repeated, including those that had finished.
    if entry := _get_cached(store, key):
        return entry
    context = PartContext(store, part)
    try:
        data = step.build(context)
    except HeadraceError as error:
        return error  # returned rather than raised, so that the pool does not add its traceback
    record_index = store.put_value(context.new_record_index) if context.new_record_index else ""
    drops = store.put_value(context.drops) if context.drops else ""
    rows = store.put_value(context.rows) if context.rows else ""
    notes = limit_unread(+context.notes)  # without the counts of zero
    entry = CacheEntry(data, record_index, drops, notes, rows, context.word_hashes)
    store.cache_put(key, entry)
    return entry


def _apply_entry(part: Part, step: Step, entry: CacheEntry, *, is_built: bool) -> Part:
    """Return the part as it is after the step. Drops and notes add to those of earlier steps."""
    return structs.replace(
        part,
        data=entry.data,
        record_index=entry.record_index or part.record_index,
        drops=(*part.drops, entry.drops) if entry.drops else part.drops,
        notes=dict(Counter(part.notes) + Counter(entry.notes)),
        rows=entry.rows,
        word_hashes=entry.word_hashes or part.word_hashes,
        earlier_data=part.earlier_data | {step.name: part.data},
        built=part.built or is_built,
    )
