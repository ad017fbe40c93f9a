"""The base class of the scorers that compare a reply with a reference."""

import json
from collections.abc import Sequence
from typing import Any

from headrace.plugin import Reply, Scorer, Settings
from headrace.plugin.scorer import Answer, Rating, ScorerContext


class ReferenceSettings(Settings):
    """The key that says where a record has its right answer."""

    reference: str = "reference"
    """The key of the record that holds the right answer. Default: the reply in the data."""


class ReferenceScorer(Scorer):
    """A scorer that applies to the records that have a reference."""

    Settings = ReferenceSettings

    def applies_to(self, record: dict[str, Any]) -> bool:
        return bool(self.read_reference(record).content)

    def rate_answers(self, answers: Sequence[Answer], context: ScorerContext) -> list[Rating]:
        """Give the reference as the reason if it has a key of its own, since no saved reply holds that."""
        key, ratings = self.settings.reference, super().rate_answers(answers, context)
        if key == "reference":
            return ratings
        return [
            rating._replace(reason=f"{key}: {self.read_reference(record).content}")
            for rating, (record, _) in zip(ratings, answers, strict=True)
        ]

    def read_reference(self, record: dict[str, Any]) -> Reply:
        """Return the record's reference, or an empty one. A value that is not text is given as JSON."""
        value = record.get(self.settings.reference)
        if isinstance(value, Reply):
            return value
        if value is None or isinstance(value, str):
            return Reply(value or "")
        return Reply(content=json.dumps(value, ensure_ascii=False))
