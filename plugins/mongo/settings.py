"""The keys of a MongoDB source."""

from typing import Self

from pydantic import Field, JsonValue, PositiveFloat, model_validator

from headrace.plugin.queue import RoundSettings


class MongoSettings(RoundSettings):
    passing = ("round_size", "rounds_ahead", "round_wait", "lease_seconds", "reconnect_seconds")

    database: str | None = None
    """Its name. Default: the URI's."""
    collection: str | None = None
    """Reads a plain collection. Without it, the database has the AgentRL layout."""
    query: dict[str, JsonValue] = Field(default_factory=dict)
    """A further filter, such as `{language: en}`."""
    split: str | None = None
    """Takes the documents with this `split`. Default: `train`; for a collection, all."""
    statuses: list[str] = Field(default_factory=lambda: ["ready", "abandoned"])
    """A record is eligible with one of these and a score."""
    reconnect_seconds: PositiveFloat = 300
    """How long an outage is waited out."""

    @model_validator(mode="after")
    def _plain_is_not_leased(self) -> Self:
        for name in [*RoundSettings.model_fields, "statuses"] if self.collection else ():
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                raise ValueError(
                    f"`{name}` is for the AgentRL layout. A `collection` is read whole, and never changed."
                )
        return self
