"""The default source: files on disk, behind a URL or in an object store."""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

from headrace.errors import JobError
from headrace.plugin import Drop, Notes, Origin, Piece, Source, SourceContext
from headrace.plugin.pieces import Edit, edit_lines, encode_piece, encode_record, read_piece
from headrace.plugins.sources import buckets, formats
from headrace.plugins.sources.discovery import find_files, match_local_path
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from headrace.store import Store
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

    @classmethod
    def edit(cls, piece: Piece, edit: Edit) -> Piece:
        """Keep JSON Lines as such, since stages read them. Arrow's dictionaries may hold other rows."""
        if piece.format == "arrow":
            return encode_piece(((line, edit(line, raw)) for line, raw in cls.read(piece, Notes())), Notes())
        if piece.format != "jsonl":
            return super().edit(piece, edit)
        return edit_lines(piece, read_piece(cls.read, piece, Notes()), edit, encode_record)


def read_file(path: Path) -> Iterator[tuple[str, object]]:
    """Yield the origin and value of each record in a local file or archive, outside any job.

    Raise `JobError` for a faulty record, or if there is none.
    """
    if not path.is_file():
        raise JobError(f"Cannot read {path}: there is no such file.")
    is_empty = True
    with TemporaryDirectory() as store:
        context = SourceContext(str(path), Path.cwd(), Store.create(store), Notes())
        for origin, piece in Files(FileSettings()).cut(context):
            for offset, record in formats.read(piece):
                if isinstance(record, Drop):
                    raise JobError(f"{origin.at(offset)}: {record.reason}: {record.detail}.")
                is_empty = False
                yield origin.at(offset), record
    if is_empty:
        raise JobError(f"{path} holds no records.")
