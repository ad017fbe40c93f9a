"""The job keys of a source that reads files."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from headrace.plugin import Settings
from headrace.settings.sizes import Size


class FileLimits(Settings):
    """Which files to read, their encoding, and the limits on their size."""

    passing = ("timeout", "max_record_bytes", "max_download_bytes", "max_unpacked_bytes")

    include: str | None = None
    """A glob that selects the files to read from a folder, archive or glob. Default: all known formats."""
    encoding: str | None = None
    """The encoding of the text files, such as `cp1251`. It overrules detection, except for a file that starts
    with a byte order mark or is recognised as UTF-16. Default: detected among UTF-8, UTF-16, UTF-32 and
    Windows-1252."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")] | None = None
    """The expected SHA-256 of a source that is a single file. A download that matches it is not requested
    again."""
    timeout: PositiveFloat = 60
    """How many seconds to wait for a server to accept a connection or to send more data."""
    max_record_bytes: Size = 128 << 20
    """The largest size allowed for one record, line or document."""
    max_download_bytes: Size = 200 << 30
    """The largest size allowed for one downloaded file."""
    max_unpacked_bytes: Size = 200 << 30
    """The largest size that one archive or compressed file may unpack to."""

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        """Return Python's canonical name for a text encoding, and reject an unknown one."""
        try:
            "a".encode(encoding or "utf-8")  # refuses codecs such as `hex`
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"'{encoding}' is not an encoding that Python knows.") from None


class FileSettings(FileLimits):
    """Which files to read, how to parse them, and the limits on their size."""

    format: Literal["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "text"] | None = None
    """The format of the files: `jsonl`, `json`, `csv`, `tsv`, `xlsx`, `parquet`, `arrow` or `text`.
    Default: by suffix."""
    split: str | None = None
    """The split to read. For plain files, it selects those that have the split as a word in their name, or
    else in their folder's name. Default: `train` for a dataset, else all files."""
    split_by: Literal["file", "line", "paragraph"] = "file"
    """What counts as one document in a text file: the whole `file`, a `line` or a `paragraph`."""
    sheet: str | None = None
    """The name of the sheet to read from a workbook. Default: the only sheet with data."""
