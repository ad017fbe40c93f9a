"""The music keys of a job."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from headrace.plugin import Settings
from headrace.plugins.fields import check_fields
from headrace.plugins.music.layouts import FIELDS

MODEL_TYPE = "headrace_music"


class MusicSettings(Settings):
    description_len: Annotated[int, Field(ge=3)] = 128
    """Tokens of a description. Longer ones are cut, and counted."""


class MusicOptions(Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to your own keys, as in `{prompt: question, completion:
    answers.text.0}`."""
    min_len: PositiveInt = 1
    """Drops an example with fewer tokens."""
    max_len: PositiveInt | None = None
    """Drops an example with more tokens."""
    overflow: Literal["continue", "cut"] = "continue"
    """With `continue`, an example longer than `seq_len` goes on in further samples, with one token of
    overlap. `cut` drops the rest, and counts it."""

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)


class Decoder(Settings):
    layers: PositiveInt = 4
    """Its layers."""
    width: PositiveInt = 256
    """A multiple of twice `heads`."""
    heads: PositiveInt = 4
    """Its attention heads."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Its dropout."""

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("`width` must be a multiple of twice `heads`.")
        return self


class NextEventSettings(Settings):
    decoder: Decoder | None = None
    """The size of a new decoder."""
