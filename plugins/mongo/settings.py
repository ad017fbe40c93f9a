"""The job keys of a MongoDB source."""

from typing import Self

from pydantic import Field, JsonValue, PositiveFloat, model_validator

from headrace.plugin.queue import RoundSettings


class MongoSettings(RoundSettings):
    """Which documents to read, and how to lease them if the database has the AgentRL layout."""

    passing = ("round_size", "rounds_ahead", "round_wait", "lease_seconds", "reconnect_seconds")

    database: str | None = None
    """The name of the database. Default: the one in the URI."""
    collection: str | None = None
    """The name of a plain collection to read. Without it, the database must have the AgentRL layout."""
    query: dict[str, JsonValue] = Field(default_factory=dict)
    """A MongoDB filter that the documents must also match, such as `{language: en}`."""
    split: str | None = None
    """Only documents whose `split` field has this value are read. Default: `train`; for a collection, all."""
    statuses: list[str] = Field(default_factory=lambda: ["ready", "abandoned"])
    """A record is eligible for training if it has one of these statuses, and a score."""
    reconnect_seconds: PositiveFloat = 300
    """How many seconds to keep retrying when the server stops answering."""

    @model_validator(mode="after")
    def _check_no_queue_keys(self) -> Self:
        """Reject the keys of a queue on a plain collection, where they would have no effect."""
        if not self.collection:
            return self
        for name in [*RoundSettings.model_fields, "statuses"]:
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                raise ValueError(
                    f"`{name}` is for the AgentRL layout. A `collection` is read whole, and never changed."
                )
        return self
