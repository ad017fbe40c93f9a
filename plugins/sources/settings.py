"""The keys of a source that reads files."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from headrace.plugin import Settings
from headrace.settings.sizes import Size


class FileSettings(Settings):
    passing = ("timeout", "max_record_bytes", "max_download_bytes", "max_unpacked_bytes")

    format: Literal["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "text"] | None = None
    """`jsonl`, `json`, `csv`, `tsv`, `xlsx`, `parquet`, `arrow` or `text`. Default: by suffix."""
    include: str | None = None
    """A glob for the files to read in a folder, archive or glob. Default: all known formats."""
    split: str | None = None
    """Picks a dataset's split, or the files that have its name as a word in their own name, or else in their
    folder's. Default: `train` for a dataset, else all files."""
    split_by: Literal["file", "line", "paragraph"] = "file"
    """What a document is in a text file: `file`, `line` or `paragraph`."""
    sheet: str | None = None
    """The sheet of a workbook. Default: its only one with data."""
    encoding: str | None = None
    """Such as `cp1251`. Default: by BOM, else UTF-8, else Windows-1252."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    """Checked for a single file. A matching download is not requested again."""
    timeout: PositiveFloat = 60
    """Seconds to wait for a server to connect or send."""
    max_record_bytes: Size = 128 << 20
    """The limit for one record, line or document."""
    max_download_bytes: Size = 200 << 30
    """The limit for one download."""
    max_unpacked_bytes: Size = 200 << 30
    """The limit for what one archive or compressed file unpacks to."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")  # refuses codecs such as `hex`
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding that Python knows.") from None
