"""The job keys of the kinds whose records hold conversations."""

from datetime import date
from typing import Literal

from pydantic import Field, JsonValue, PositiveInt

from headrace import plugin
from headrace.plugins.chat.fitting import Overlong
from headrace.plugins.language.kind import LanguageSettings
from headrace.settings.sizes import Size


class RenderingSettings(LanguageSettings):
    chat_template: str | None = None
    """A Jinja file. It is saved with the trained model. Default: the model's."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the template, such as `{enable_thinking: false}`."""
    template_date: date = date(2026, 1, 1)
    """The date for templates that print today's."""
    processor_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Settings for the model's processor. They are saved with the trained model."""
    max_pixels: PositiveInt | None = None
    """Larger images are shrunk to this area, and counted."""
    max_image_bytes: Size = 20 << 20
    """A larger file costs its record. So does an image of over 179 million pixels."""
    image_hosts: list[str] = Field(default_factory=list)
    """Hosts that may be fetched although they are not public."""


class RenderingOptions(plugin.Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to your own keys, as in `{prompt: question, completion:
    answers.text.0}`."""
    overlong: Overlong = "trim"
    """`trim` keeps the leading whole turns that fit, and drops the record if no reply does. `drop` and
    `error` do as they say."""
    reasoning: Literal["keep", "drop"] = "keep"
    """`drop` removes reasoning fields, for a template that has no place for them."""
    tool_list: Literal["keep", "drop"] = "keep"
    """`drop` removes the list of tools, for a template that has no place for it."""
    images: Literal["keep", "drop"] = "keep"
    """`drop` trains without them."""
