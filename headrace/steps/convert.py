"""The `convert` step: turns the records of a part into samples."""

from dataclasses import dataclass
from typing import Any

from headrace.errors import Drop
from headrace.plugin import Kind
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import Item
from headrace.steps.runner import PartContext, Step


@dataclass(frozen=True)
class KindStep(Step):
    """The base of the steps that call an instance of the kind, and so depend on its recipe and options."""

    kind: PluginRef[Kind[Any, Any]]
    recipe: dict[str, Any]
    options: dict[str, Any]

    def settings(self) -> object:
        return self.kind.code, self.recipe, self.options

    def create_kind(self, context: PartContext) -> Kind[Any, Any]:
        plugin = self.kind.plugin
        return plugin(self.recipe, plugin.Options.model_validate(self.options), context.store)


class Convert(KindStep):
    """The step that calls `Kind.convert` on each record. A record that gives no sample is dropped."""

    name = "convert"
    version = 2

    def build(self, context: PartContext) -> str:
        kind = self.create_kind(context)

        def convert(item: Item[Any]) -> list[Any]:
            samples = kind.convert(item.value, context.notes)
            if not samples:
                raise Drop("gave no sample")
            return samples

        records = context.items(kind.record_type)
        return context.store.put_value(list(context.flat_map(records, convert)))
