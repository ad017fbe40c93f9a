"""The `redact` filter and its keys. docs/reference/personal-data.md states what it finds."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from headrace.models.resolve import find_model
from headrace.plugin import Settings
from headrace.plugin.transform import RawFilter
from headrace.plugins.filters import detectors
from headrace.plugins.filters.api_keys import find_api_keys
from headrace.plugins.filters.detectors import Span, to_digits
from headrace.plugins.filters.names import DEFAULT_MODEL, find_names
from headrace.plugins.filters.phones import find_phones
from headrace.plugins.filters.redactor import DataType, Redactor

TypeName = Literal["email", "phone", "card", "iban", "ip", "ssn", "api_key"]

_SUBSCRIBER_DIGITS = 9
"""Two phone numbers that end in the same digits are one, with or without the country's code."""


class RedactSettings(Settings):
    """The keys of the `redact` filter."""

    passing = ("keep_downloads",)

    types: list[TypeName] = Field(default_factory=lambda: list(get_args(TypeName)))
    """The types to replace, among `email`, `phone`, `card`, `iban`, `ip`, `ssn` and `api_key`.
    Default: all."""
    patterns: dict[Annotated[str, Field(pattern=r"^[A-Za-z]\w{0,39}$")], str] = Field(default_factory=dict)
    """Further types, each a name with a regular expression, as in `{customer: "C-[0-9]{6}"}`."""
    names: bool | str = False
    """Also replaces people's names. `true` finds them with `dslim/bert-base-NER`, which knows English. Or
    name another token classification model, on the hub or in a folder."""
    allow: list[str] = Field(default_factory=list)
    """Values that stay, such as your own support address."""
    regions: list[str] = Field(default_factory=lambda: ["US", "GB"])
    """The countries whose phone numbers are found even without a country code or a word such as "call".
    Default: `[US, GB]`."""
    drop: bool = False
    """Leaves out a record that has personal data, in place of redacting it."""
    keep_downloads: bool = False
    """Lets the store cache downloads and unpacked archives that hold personal data. Otherwise each
    preparation fetches them anew, and then deletes them."""

    @field_validator("patterns")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, str]) -> dict[str, str]:
        for name, pattern in patterns.items():
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"the pattern of {name} matches the empty text.")
            except re.error as error:
                raise ValueError(f"the pattern of {name} is no regular expression: {error}.") from None
        return patterns

    @field_validator("regions")
    @classmethod
    def _check_regions(cls, regions: list[str]) -> list[str]:
        from phonenumbers import SUPPORTED_REGIONS

        if unknown := [region for region in regions if region.upper() not in SUPPORTED_REGIONS]:
            raise ValueError(f"'{unknown[0]}' is not the two-letter code of a country, such as DE.")
        return [region.upper() for region in regions]

    @model_validator(mode="after")
    def _check_something_is_sought(self) -> Self:
        if not (self.types or self.patterns or self.names):
            raise ValueError("with no `types`, `patterns` or `names`, nothing would be redacted.")
        return self

    @property
    def name_model(self) -> str | None:
        return DEFAULT_MODEL if self.names is True else self.names or None


class Redact(RawFilter):
    """Replaces emails, phone numbers, cards, IBANs, IP addresses, SSNs and API keys with placeholders."""

    Settings = RedactSettings

    def open(self, folder: Path | None, join_keys: Collection[str]) -> Redactor:
        settings: RedactSettings = self.settings
        has_number = attrgetter("has_long_number")
        phones = partial(find_phones, regions=settings.regions)
        built_in = [
            DataType("api_key", find_api_keys, attrgetter("has_long_word"), str, reads_key=True),
            DataType("email", detectors.find_emails, attrgetter("has_at_sign")),
            DataType("iban", detectors.find_ibans, has_number, detectors.to_compact),
            DataType("card", detectors.find_cards, has_number, to_digits, reads_key=True),
            DataType("ssn", detectors.find_ssns, has_number, to_digits, reads_key=True),
            DataType("ip", detectors.find_ip_addresses, attrgetter("has_address"), reads_key=True),
            DataType("phone", phones, has_number, _normalize_phone, reads_key=True),
        ]
        types = [
            *(
                DataType(name, partial(_find_pattern, re.compile(each)))
                for name, each in settings.patterns.items()
            ),
            *(each for each in built_in if each.name in settings.types),
        ]
        if model := settings.name_model:
            types.append(DataType("name", partial(find_names, model=model, folder=folder)))
        return Redactor(types, settings.allow, join_keys, drops=settings.drop)

    def identify_model(self, folder: Path | None) -> str | None:
        model = self.settings.name_model
        return find_model(model, folder or Path()).identity if model else None

    @property
    def keeps_downloads(self) -> bool:
        return bool(self.settings.keep_downloads)


def _find_pattern(pattern: re.Pattern[str], text: str) -> Iterator[Span]:
    return (match.span() for match in pattern.finditer(text))


def _normalize_phone(text: str) -> str:
    number, _, extension = text.partition("x")
    return f"{to_digits(number)[-_SUBSCRIBER_DIGITS:]}x{to_digits(extension)}"
