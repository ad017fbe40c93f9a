"""The `examples` step: lists the prompts and references of a part's held-out and validation records."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
from msgspec import structs

from headrace.plugin.examples import Example, HasExamples
from headrace.shards.parts import Item, Part
from headrace.shards.topics import Holdout, Topics
from headrace.steps.convert import Convert, KindStep
from headrace.steps.parse import Parse
from headrace.steps.runner import PartContext


@dataclass(frozen=True)
class ListExamples(KindStep):
    """The step from a tokenized part to a list of `Example`.

    A shard holds only tokens. So this goes back to the records that were converted, and to the raw ones,
    whose other keys a scorer may need.
    """

    name = "examples"
    version = 2
    parse: Parse
    holdout: Holdout

    def settings(self) -> object:
        return super().settings(), self.parse.settings(), self.holdout

    def inputs(self, part: Part) -> tuple[str, ...]:
        return part.earlier_data[Parse.name], part.earlier_data[Convert.name], part.record_index, part.topics

    def build(self, context: PartContext) -> str:
        store, part, kind = context.store, context.part, self.create_kind(context)
        record_index = context.record_index()
        is_scored = Topics.load(store, part.topics, record_index).scored_mask(record_index, self.holdout)
        if not (is_scored.any() and isinstance(kind, HasExamples)):
            return store.put_value([])

        def go_back_to(step: str) -> PartContext:
            return PartContext(store, structs.replace(part, data=part.earlier_data[step]))

        all_raws = islice(self.parse.read_records(go_back_to(Parse.name)), np.flatnonzero(is_scored)[-1] + 1)
        raws = {number: raw for number, (_, _, raw) in enumerate(all_raws) if is_scored[number]}

        def make_examples(item: Item[object]) -> list[Example]:
            record_id = record_index.identity(item.record).hex()
            return list(kind.make_examples(record_id, item.value, raws[item.record]))

        records = go_back_to(Convert.name)  # it takes the drops, which `convert` has reported already
        items = [item for item in records.items(kind.record_type) if is_scored[item.record]]
        return store.put_value(list(records.flat_map(items, make_examples)))
