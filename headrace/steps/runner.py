"""Runs a step over parts: what the store has is reused, and the rest is built in the pool."""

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
        """By step, the parts for which it is the first step that is not cached."""

    def count(self, step: str, parts: int) -> None:
        if parts:
            self.would_build[step] = parts


def dry_run(workspace: Workspace, tasks: Callable[[Workspace], T]) -> tuple[T | None, dict[str, int]]:
    """Call `tasks` without building anything. Return its result and `DryRun.would_build`.

    The result covers only the cached parts, and is None if a stage ended the dry run.
    """
    dry = DryRun(workspace)
    try:
        return tasks(dry), dry.would_build
    except NotCachedError:
        return None, dry.would_build


class CacheEntry(Struct):
    """What a step made of a part. Written last, so a part without one is built again."""

    data: str
    record_index: str = msgspec.field(name="ledger")
    drops: str
    notes: dict[str, int]
    rows: str
    word_hashes: str = msgspec.field(name="prose", default="")

    @property
    def names(self) -> list[str]:
        return [
            name for name in (self.data, self.record_index, self.drops, self.rows, self.word_hashes) if name
        ]


@dataclass
class PartContext:
    """One step's work on one part: its input, and the tally that it keeps."""

    store: Store
    part: Part
    notes: Notes = field(default_factory=Counter)
    drops: list[DropEntry] = field(default_factory=list)
    new_record_index: RecordIndex | None = None
    rows: RowIndex | None = None
    word_hashes: str = ""

    def items(self, value_type: Any) -> list[Item[Any]]:
        return self.store.get_value(self.part.data, list[Item[value_type]])

    def record_index(self) -> RecordIndex:
        return self.store.get_value(self.part.record_index, RecordIndex)

    def drop(self, record: int, why: Drop) -> None:
        self.drops.append(DropEntry(record, why.reason, why.detail, isinstance(why, Invalid)))

    def expand(self, items: list[Item[Any]], function: Callable[[Item[Any]], list[T]]) -> Iterator[Item[T]]:
        """Maps each item to any number of new ones. A `Drop` costs that item; other faults get its origin."""
        for item in items:
            try:
                values = function(item)
            except Drop as why:
                self.drop(item.record, why)
                continue
            except JobError as error:
                raise JobError(f"{self.origin(item.record)}: {error}") from None
            except Exception as error:
                error.add_note(f"The record is {self.origin(item.record)}.")
                raise
            for value in values:
                yield Item(item.record, value)

    def origin(self, record: int) -> str:
        return self.record_index().origin(self.part.origins, record)


class Step(ABC):
    """Maps a part to a part. It is sent to pool workers, so it holds plain values."""

    name: ClassVar[str]
    version: ClassVar[int] = 1

    @abstractmethod
    def settings(self) -> object:
        """All that decides the output besides the part's content. Never a path, time or worker count."""

    @abstractmethod
    def build(self, context: PartContext) -> str:
        """Stores the output and returns its digest."""


def run_step(workspace: Workspace, step: Step, listing: Listing) -> Listing:
    store = workspace.store
    identity = digest_value(step.name, step.version, step.settings())
    keys = [digest_value(identity, part.data, part.record_index) for part in listing.parts]
    receipts = {
        key: found for key, found in zip(keys, store.map(partial(_recall, store), keys), strict=True) if found
    }
    missing = {key: part for key, part in zip(keys, listing.parts, strict=True) if key not in receipts}
    if isinstance(workspace, DryRun):  # only the cached parts go on to the next step
        workspace.count(step.name, len(missing))
        there = (pair for pair in zip(keys, listing.parts, strict=True) if pair[0] in receipts)
        return listing.with_parts([_advance(part, receipts[key], False) for key, part in there])

    label = f"{step.name} {workspace.job.inputs[listing.source].name}"
    results = workspace.pool.map(_build, [(step, store, key, part) for key, part in missing.items()], label)
    with progress.bar(label, len(missing), "part") as bar:
        for result, key in zip(results, missing, strict=True):
            if isinstance(result, HeadraceError):
                workspace.pool.close()
                raise result
            receipts[key] = result
            bar.update()
    workspace.used_objects.update(name for each in receipts.values() for name in each.names)
    parts = zip(keys, listing.parts, strict=True)
    return listing.with_parts([_advance(part, receipts[key], key in missing) for key, part in parts])


def _recall(store: Store, key: str) -> CacheEntry | None:
    receipt = store.cache_get(key, CacheEntry)
    return receipt if receipt and all(map(store.has, receipt.names)) else None


def _build(step: Step, store: Store, key: str, part: Part) -> CacheEntry | HeadraceError:
    if receipt := _recall(store, key):  # a group that lost its node is run again whole
        return receipt
    context = PartContext(store, part)
    try:
        data = step.build(context)
    except HeadraceError as error:
        return error  # as a value, it arrives without the pool's traceback
    record_index = store.put_value(context.new_record_index) if context.new_record_index else ""
    drops = store.put_value(context.drops) if context.drops else ""
    rows = store.put_value(context.rows) if context.rows else ""
    receipt = CacheEntry(data, record_index, drops, dict(+context.notes), rows, context.word_hashes)
    store.cache_put(key, receipt)
    return receipt


def _advance(part: Part, receipt: CacheEntry, built: bool) -> Part:
    return structs.replace(
        part,
        data=receipt.data,
        record_index=receipt.record_index or part.record_index,
        drops=(*part.drops, receipt.drops) if receipt.drops else part.drops,
        notes=dict(Counter(part.notes) + Counter(receipt.notes)),
        rows=receipt.rows,
        word_hashes=receipt.word_hashes or part.word_hashes,
        built=part.built or built,
    )
