"""The keys of a MongoDB source."""

from typing import Self

from pydantic import Field, JsonValue, PositiveFloat, model_validator

from headrace.leasing import RoundSettings


class MongoSettings(RoundSettings):
    passing = ("round_size", "rounds_ahead", "round_wait", "lease_seconds", "reconnect_seconds")

    database: str | None = None
    collection: str | None = None
    query: dict[str, JsonValue] = Field(default_factory=dict)
    split: str | None = None
    statuses: list[str] = Field(default_factory=lambda: ["ready", "abandoned"])
    reconnect_seconds: PositiveFloat = 300

    @model_validator(mode="after")
    def _plain_is_not_leased(self) -> Self:
        for name in [*RoundSettings.model_fields, "statuses"] if self.collection else ():
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                raise ValueError(
                    f"`{name}` is for the AgentRL layout. A `collection` is read whole, and never changed."
                )
        return self
