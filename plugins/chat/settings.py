"""The job keys of every kind that renders conversations."""

from datetime import date
from typing import ClassVar, Literal

from pydantic import Field, JsonValue, PositiveInt, field_validator

from headrace import plugin
from headrace.plugins.chat.truncation import Overlong
from headrace.plugins.fields import check_fields
from headrace.plugins.language.kind import LanguageSettings
from headrace.settings.sizes import Size


class RenderingSettings(LanguageSettings):
    """The keys for the chat template and for images, which apply to the whole job."""

    chat_template: str | None = None
    """The path of a Jinja chat template, which is saved with the trained model. Default: the model's."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables to pass to the chat template, such as `{enable_thinking: false}`."""
    template_date: date = date(2026, 1, 1)
    """The date that a chat template gets as today's, so that its output is the same on every day."""
    processor_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the model's image processor. They are saved with the trained model."""
    max_pixels: PositiveInt | None = None
    """An image with more pixels than this is shrunk to this area, and counted in the summary."""
    max_image_bytes: Size = 20 << 20
    """A record is invalid if one of its image files is larger than this, or has over 179 million pixels."""
    image_hosts: list[str] = Field(default_factory=list)
    """Hosts from which images may be fetched although their addresses are not public."""


class RenderingOptions(plugin.Settings):
    """The keys for reading conversations, which each source may set."""

    field_names: ClassVar[tuple[str, ...]] = ()
    """The names that the kind lets `fields` map."""

    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to your own keys, as in `{prompt: question, completion:
    answers.text.0}`. `group` names the key that keeps records [in one split](held-out.md#topics)."""
    # These two are left out of a dump unless they are set, since the options are part of a queue run's id.
    system: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """The system prompt of every conversation, in place of any that it begins with. `""` removes it."""
    tools: str | list[JsonValue] | None = Field(default=None, exclude_if=lambda value: value is None)
    """The tools of every conversation, in place of any that a record has: the path of a file, or a list."""
    overlong: Overlong = "trim"
    """What to do with a conversation that is longer than `seq_len`. `trim` keeps the leading turns that fit,
    and drops the record if no reply does. `drop` drops the record, and `error` ends the job."""
    reasoning: Literal["keep", "drop"] = "keep"
    """`drop` removes the replies' reasoning fields, for a chat template that cannot render them."""
    tool_list: Literal["keep", "drop"] = "keep"
    """`drop` removes the list of tools, for a chat template that cannot render it."""
    images: Literal["keep", "drop"] = "keep"
    """`drop` removes the images from conversations, and trains on their text alone."""

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, cls.field_names)
