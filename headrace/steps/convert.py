"""Turns records into samples."""

from dataclasses import dataclass
from typing import Any

from headrace.errors import Drop
from headrace.plugin import Kind
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import Item
from headrace.steps.runner import PartContext, Step


@dataclass(frozen=True)
class KindStep(Step):
    """A step that an instance of the kind does."""

    kind: PluginRef[Kind[Any, Any]]
    recipe: dict[str, Any]
    options: dict[str, Any]

    def settings(self) -> object:
        return self.kind.code, self.recipe, self.options

    def instance(self, context: PartContext) -> Kind[Any, Any]:
        plugin = self.kind.plugin
        return plugin(self.recipe, plugin.Options.model_validate(self.options), context.store)


class Convert(KindStep):
    name = "convert"

    def build(self, context: PartContext) -> str:
        kind = self.instance(context)

        def samples(item: Item[Any]) -> list[Any]:
            made = kind.convert(item.value, context.notes)
            if not made:
                raise Drop("gave no sample")
            return made

        return context.store.put_value(list(context.expand(context.items(kind.record_type), samples)))
