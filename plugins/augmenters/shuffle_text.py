"""The `shuffle_text` augmenter: reorders the text within positive passages."""

from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import Annotated

from msgspec import structs
from pydantic import Field

from headrace.plugin import Augmenter, Settings
from headrace.plugins.retrieval.records import Group, text_key

_MAX_UNSHUFFLED_CHARS = 100
_PERMUTATIONS = list(permutations(range(3)))[1:]  # all but the identity


class ShuffleSettings(Settings):
    """The keys of the `shuffle_text` augmenter."""

    probability: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The probability that a positive passage of over 100 characters is shuffled."""


class ShuffleText(Augmenter[Group]):
    """For retrieval: cuts some positives of over 100 characters in three, and reorders the pieces."""

    Settings = ShuffleSettings
    record_type = Group

    def augment(self, record: Group, rng: Random) -> Iterator[Group]:
        positives = [self._maybe_shuffle(text, rng) for text in record.positives]
        # The original of a shuffled passage is still relevant, so it must not be drawn as a negative.
        original_keys = [text_key(text) for text in record.positives if text not in positives]
        yield structs.replace(
            record, positives=positives, known_positives=record.known_positives + original_keys
        )

    def _maybe_shuffle(self, text: str, rng: Random) -> str:
        """Return the text as it is or, with `probability`, its thirds in another order."""
        if len(text) <= _MAX_UNSHUFFLED_CHARS or rng.random() >= self.settings.probability:
            return text
        piece_length = -(-len(text) // 3)
        order = _PERMUTATIONS[int(rng.random() * len(_PERMUTATIONS))]
        return " ".join(text[index * piece_length : (index + 1) * piece_length] for index in order)
