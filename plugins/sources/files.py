"""The source for files, on disk or behind a URL."""

from collections.abc import Iterator
from typing import ClassVar

from headrace.plugin import Notes, Origin, Piece, Source, SourceContext
from headrace.plugins.sources import buckets, formats
from headrace.plugins.sources.finding import find_files, local_matches
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from headrace.strings.urls import scheme


class Files(Source):
    """JSONL, JSON, CSV, TSV, Excel, Parquet and text: a file, folder, glob, archive or URL."""

    Settings: ClassVar[type[FileSettings]] = FileSettings
    schemes: ClassVar[tuple[str, ...]] = ("", "http", "https", *buckets.SCHEMES)

    def check(self, context: SourceContext) -> None:
        if not scheme(context.path):
            local_matches(context)

    def files(self, context: SourceContext) -> list[File]:
        return find_files(context, self.settings)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        for file in self.files(context):
            if file.top:
                context.folders[file.name] = str(file.path.parent), str(file.top)
            yield from formats.cut(file, self.settings, context.notes)

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        return formats.read(piece)
