"""The default source: files on disk, behind a URL or in an object store."""

import re
from collections.abc import Iterator
from typing import ClassVar

from headrace.plugin import Notes, Origin, Piece, Source, SourceContext
from headrace.plugins.sources import buckets, formats
from headrace.plugins.sources.discovery import find_files, match_local_path
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from headrace.strings.file_names import to_portable_path
from headrace.strings.urls import scheme

_BATCH_LINE = re.compile(
    rb'\s*(?=.*"(custom_id|key)"\s*:).*"(body|params|request|response|result)"\s*:\s*[{n]'
)
BATCH_MARK = "batch"
"""The mark of a source that may hold the input and output files of a vendor's batch API."""


class Files(Source):
    """JSONL, JSON, CSV, TSV, Excel, Parquet and text: a file, folder, glob, archive or URL.

    `files` lists the files, and `headrace.plugins.sources.formats` cuts and reads each by its format. A
    subclass that gets its files elsewhere, such as `Hub`, overrides `files` and `check`.
    """

    Settings: ClassVar[type[FileSettings]] = FileSettings
    schemes: ClassVar[tuple[str, ...]] = ("", "http", "https", *buckets.SCHEMES)

    def check(self, context: SourceContext) -> None:
        if not scheme(context.path):
            match_local_path(context)

    def files(self, context: SourceContext) -> list[File]:
        """Return the source's data files in reading order, downloaded and unpacked where needed."""
        return find_files(context, self.settings)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        for file in self.files(context):
            if file.root:
                context.folders[file.name] = to_portable_path(file.path.parent), to_portable_path(file.root)
            for origin, piece in formats.cut(file, self.settings, context.notes):
                if piece.format == "jsonl" and _BATCH_LINE.match(piece.data):
                    context.marks.add(BATCH_MARK)
                yield origin, piece

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        return formats.read(piece)
