"""The `filter` step: applies the job's filters, in order, to each record of a part."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from headrace.errors import Invalid, JobError
from headrace.plugin import Filter, Kind
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import Item
from headrace.steps.runner import PartContext, Step
from headrace.store.hashing import DIGEST_SIZE, fingerprint


@dataclass(frozen=True)
class ApplyFilters(Step):
    """The step from parsed records to filtered ones.

    It follows the topics and keeps the split keys, so a new filter moves no record to another split. The
    identities are taken again, so records that a filter has made equal are duplicates.
    """

    name = "filter"
    kind: PluginRef[Kind[Any, Any]]
    filters: tuple[PluginRef[Filter[Any]], ...]

    def settings(self) -> object:
        return self.kind.code, [ref.cache_key for ref in self.filters]

    def build(self, context: PartContext) -> str:
        kind = self.kind.plugin
        items = context.items(kind.record_type)
        for ref in self.filters:
            items = list(context.flat_map(items, partial(self._apply, context, ref.name, ref.create())))

        record_index = context.record_index()
        identities = [bytes(DIGEST_SIZE)] * len(record_index.lines)
        scores: list[float | None] = [None] * len(record_index.scores)
        for item in items:
            identities[item.record] = fingerprint(kind.identity(item.value))
            if scores:
                scores[item.record] = kind.score(item.value)
        context.new_record_index = structs.replace(
            record_index, identities=b"".join(identities), scores=scores
        )
        return context.store.put_value(items)

    def _apply(self, context: PartContext, name: str, plugin: Filter[Any], item: Item[Any]) -> list[Any]:
        if not isinstance(item.value, plugin.record_type):
            context.notes[f"records of a type that the filter {name} does not take"] += 1
            return [item.value]
        identity = self.kind.plugin.identity(item.value)
        record = plugin.filter(item.value)
        if not (isinstance(record, type(item.value)) or isinstance(item.value, type(record))):
            raise JobError(
                f"the filter {name} returned {type(record).__name__} for a {type(item.value).__name__}. "
                "Return the record, or raise `Drop` to leave it out."
            )
        if self.kind.plugin.identity(record) != identity:
            try:
                self.kind.plugin.check_rewritten(record, context.notes)
            except Invalid as error:
                raise Invalid(error.reason, f"after the filter {name}, {error.detail}") from None
            context.notes[f"records that the filter {name} rewrote"] += 1
        return [record]
