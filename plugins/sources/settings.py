"""The keys of a source that reads files."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from headrace.plugin import Settings
from headrace.sizes import Size


class FileSettings(Settings):
    passing = ("timeout", "max_record_bytes", "max_download_bytes", "max_unpacked_bytes")

    format: Literal["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "text"] | None = None
    include: str | None = None
    split: str | None = None
    split_by: Literal["file", "line", "paragraph"] = "file"
    sheet: str | None = None
    encoding: str | None = None
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    timeout: PositiveFloat = 60
    max_record_bytes: Size = 128 << 20
    max_download_bytes: Size = 200 << 30
    max_unpacked_bytes: Size = 200 << 30

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")  # refuses codecs such as `hex`
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding that Python knows.") from None
