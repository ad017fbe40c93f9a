"""Applies the job's augmenters, in order, to each record."""

from dataclasses import dataclass
from random import Random
from typing import Any

from headrace.errors import Drop
from headrace.job.job import Augmentation
from headrace.plans.seeds import derive_seed
from headrace.plugin import Augmenter, Kind
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import Item
from headrace.steps.runner import PartContext, Step


@dataclass(frozen=True)
class Augment(Step):
    name = "augment"
    kind: PluginRef[Kind[Any, Any]]
    chain: tuple[Augmentation, ...]
    seed: int
    held_out_fraction: float

    def settings(self) -> object:
        chain = [(each.augmenter.code, each.augmenter.values, each.variants) for each in self.chain]
        return self.kind.code, chain, self.seed, self.held_out_fraction

    def build(self, context: PartContext) -> str:
        record_index = context.record_index()
        held = record_index.held_out(self.held_out_fraction)
        items = context.items(self.kind.plugin.record_type)
        for stage, each in enumerate(self.chain):
            augmenter, random = each.augmenter.plugin(each.augmenter.settings), each.random
            outputs: list[Item[Any]] = []
            variant, previous = 0, -1
            for item in items:
                if not isinstance(item.value, augmenter.record_type) or (random and held[item.record]):
                    outputs.append(item)
                    continue
                identity = record_index.identity(item.record)
                for _ in range(each.variants):
                    variant, previous = (variant + 1 if item.record == previous else 0), item.record
                    rng = Random(derive_seed(self.seed, identity, stage, variant))
                    outputs += _apply(context, each.augmenter.name, augmenter, item, rng)
            items = outputs
        return context.store.put_value(items)


def _apply(
    context: PartContext, name: str, augmenter: Augmenter[Any], item: Item[Any], rng: Random
) -> list[Item[Any]]:
    def records(item: Item[Any]) -> list[Any]:
        made = list(augmenter.augment(item.value, rng))
        if not made:
            raise Drop(f"removed by {name}")
        return made

    return list(context.expand([item], records))
