"""The job keys of the music kind and of the `next_event` objective."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from headrace.plugin import Settings
from headrace.plugins.fields import check_fields
from headrace.plugins.music.json_records import FIELDS

MODEL_TYPE = "headrace_music"
"""The `model_type` in a music model's `config.json`."""


class MusicSettings(Settings):
    """The keys that a music job sets once, at its top level."""

    description_len: Annotated[int, Field(ge=3)] = 128
    """The most tokens in a description, special tokens included. Longer ones are truncated and counted."""


class MusicOptions(Settings):
    """The keys that each source of a music job may set."""

    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to the keys of your records, as in `{descs: captions, example:
    notes}`. `group` names the key of a record's [topic](held-out.md#topics)."""
    min_len: PositiveInt = 1
    """Drops an example that has fewer event tokens than this."""
    max_len: PositiveInt | None = None
    """Drops an example that has more event tokens than this."""
    overflow: Literal["continue", "cut"] = "continue"
    """What happens to an example that is longer than `seq_len`. `continue` splits it into several samples,
    which overlap by one token. `cut` truncates it, and counts the tokens that are lost."""

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)


class DecoderSettings(Settings):
    """The keys under `train.decoder`."""

    layers: PositiveInt = 4
    """The number of the decoder's layers."""
    width: PositiveInt = 256
    """The decoder's hidden size. It must be a multiple of twice `heads`."""
    heads: PositiveInt = 4
    """The number of the decoder's attention heads."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The decoder's dropout probability."""

    @model_validator(mode="after")
    def _check_head_size(self) -> Self:
        if self.width % (2 * self.heads):  # rotary embeddings need an even head size
            raise ValueError("`width` must be a multiple of twice `heads`.")
        return self


class NextEventSettings(Settings):
    """The keys that the `next_event` objective adds under `train`."""

    decoder: DecoderSettings | None = None
    """The size of the new decoder that is added to a text encoder. A trained music model keeps its own."""
