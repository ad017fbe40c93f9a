"""The keys of a source that reads files."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from headrace.plugin import Settings


class FileSettings(Settings):
    passing = ("timeout", "max_unpacked_bytes")

    format: Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text"] | None = None
    include: str | None = None
    split: str | None = None
    split_by: Literal["file", "line", "paragraph"] = "file"
    encoding: str | None = None
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    timeout: PositiveFloat = 60
    max_unpacked_bytes: PositiveInt = 200 << 30

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding that Python knows.") from None
