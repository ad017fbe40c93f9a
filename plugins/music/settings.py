"""The music keys of a job. docs/music.md describes them."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from headrace.plugin import Settings
from headrace.plugins.fields import check_fields
from headrace.plugins.music.layouts import FIELDS

MODEL_TYPE = "headrace_music"


class MusicSettings(Settings):
    description_len: Annotated[int, Field(ge=3)] = 128


class MusicOptions(Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    min_len: PositiveInt = 1
    max_len: PositiveInt | None = None
    overflow: Literal["continue", "cut"] = "continue"

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)


class Decoder(Settings):
    layers: PositiveInt = 4
    width: PositiveInt = 256
    heads: PositiveInt = 4
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("`width` must be a multiple of twice `heads`.")
        return self


class NextEventSettings(Settings):
    decoder: Decoder | None = None
