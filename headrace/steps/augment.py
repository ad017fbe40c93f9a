"""The `augment` step: applies the job's augmenters, in order, to each record of a part."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random
from typing import Any

from headrace.errors import Drop
from headrace.job.job import Augmentation
from headrace.plans.seeds import derive_seed
from headrace.plugin import Kind
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import Item, Part
from headrace.shards.topics import Holdout, Topics
from headrace.steps.runner import PartContext, Step


@dataclass(frozen=True)
class Augment(Step):
    """The step from records to augmented records. Each augmenter takes the output of the one before it.

    A record passes an augmenter unchanged if it has another type than the augmenter takes, or if the
    augmenter is random and the record is held out.

    Each call gets its own generator, seeded by the job's seed, the record's identity, the augmenter's
    position and the variant's number. So the output does not depend on which part a record falls in.
    """

    name = "augment"
    kind: PluginRef[Kind[Any, Any]]
    augmentations: tuple[Augmentation, ...]
    seed: int
    holdout: Holdout

    def settings(self) -> object:
        augmentations = [
            (augmentation.augmenter.code, augmentation.augmenter.values, augmentation.variants)
            for augmentation in self.augmentations
        ]
        settings = self.kind.code, augmentations, self.seed, self.holdout.fraction
        return (settings, self.holdout) if self.holdout.validation_fraction else settings

    def inputs(self, part: Part) -> tuple[str, ...]:
        is_split = 0 < self.holdout.fraction < 1 or self.holdout.validation_fraction
        is_split_by_topics = part.topics and self.holdout.is_by_topic and is_split
        return (*super().inputs(part), part.topics) if is_split_by_topics else super().inputs(part)

    def build(self, context: PartContext) -> str:
        record_index = context.record_index()
        topics = Topics.load(context.store, context.part.topics, record_index)
        is_held_out = topics.scored_mask(record_index, self.holdout)
        items = context.items(self.kind.plugin.record_type)
        for position, augmentation in enumerate(self.augmentations):
            augmenter = augmentation.augmenter.plugin(augmentation.augmenter.settings)
            is_random = augmentation.is_random
            function = augmenter.augment if position + 1 < len(self.augmentations) else augmenter.augment_last
            outputs: list[Item[Any]] = []
            variant = 0
            previous_record = -1
            for item in items:
                is_supported = isinstance(item.value, augmenter.record_type)
                if not is_supported or (is_random and is_held_out[item.record]):
                    outputs.append(item)
                    continue
                identity = record_index.identity(item.record)
                for _ in range(augmentation.variants):
                    # An earlier augmenter may have made several items of a record. The count runs on
                    # through them, so that no two get the same seed.
                    variant = variant + 1 if item.record == previous_record else 0
                    previous_record = item.record
                    rng = Random(derive_seed(self.seed, identity, position, variant))
                    outputs += _apply(context, augmentation.augmenter.name, function, item, rng)
            items = outputs
        return context.store.put_value(items)


def _apply(
    context: PartContext,
    name: str,
    function: Callable[[Any, Random], Iterable[Any]],
    item: Item[Any],
    rng: Random,
) -> list[Item[Any]]:
    """Call an augmenter on one item. If it yields nothing, record a drop in the augmenter's name."""

    def augment(item: Item[Any]) -> list[Any]:
        records = list(function(item.value, rng))
        if not records:
            raise Drop(f"removed by {name}")
        return records

    return list(context.flat_map([item], augment))
