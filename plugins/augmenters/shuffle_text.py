"""The `shuffle_text` augmenter."""

from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import Annotated

from msgspec import structs
from pydantic import Field

from headrace.plugin import Augmenter, Settings
from headrace.plugins.retrieval.records import Group, text_key

_SHORTEST = 100
_OTHER_ORDERS = list(permutations(range(3)))[1:]


class ShuffleSettings(Settings):
    probability: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The chance for each positive."""


class ShuffleText(Augmenter[Group]):
    """For retrieval: cuts some positives of over 100 characters in three, and reorders the pieces."""

    Settings = ShuffleSettings
    record_type = Group

    def augment(self, record: Group, rng: Random) -> Iterator[Group]:
        positives = [self._shuffled(text, rng) for text in record.positives]
        replaced = [text_key(text) for text in record.positives if text not in positives]
        yield structs.replace(record, positives=positives, known=record.known + replaced)

    def _shuffled(self, text: str, rng: Random) -> str:
        if len(text) <= _SHORTEST or rng.random() >= self.settings.probability:
            return text
        size = -(-len(text) // 3)
        order = _OTHER_ORDERS[int(rng.random() * len(_OTHER_ORDERS))]
        return " ".join(text[n * size : (n + 1) * size] for n in order)
