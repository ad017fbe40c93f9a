"""The `documents` source, whose records are whole files."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import PurePosixPath

from headrace.errors import JobError
from headrace.plugin import Drop, Invalid, Notes, Origin, Piece, Source, SourceContext
from headrace.plugins.documents.blocks import Outline
from headrace.plugins.sources.discovery import DOCUMENT_FORMATS, Wanted, find_files
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.rewrites import check_not_rewritten
from headrace.plugins.sources.settings import FileLimits, FileSettings
from headrace.plugins.sources.streams import (
    ENCODING_HINT,
    WINDOWS_1252_NOTE,
    File,
    check_record_size,
    open_bytes,
)
from headrace.strings.encoding import detect_encoding
from headrace.strings.file_names import to_portable_path

DOCUMENTS_MARK = "documents"
"""The mark on the listing of this source."""

_WANTED = Wanted(DOCUMENT_FORMATS, is_data=False)
_LIBRARIES = ("lxml", "mammoth", "markdown_it", "pypdfium2")
_BINARY_FORMATS = ("pdf", "word")


class Documents(Source):
    """Markdown, HTML, PDF, Word and text files, each as one record: a file, folder, glob, archive or URL.

    Each file is a part of its own, so that editing one rebuilds no other.
    """

    Settings = FileLimits
    schemes = Files.schemes
    general = False
    part_bytes = 1
    whole = True

    def check(self, context: SourceContext) -> None:
        check_installed()
        Files(self._file_settings).check(context)

    def files(self, context: SourceContext) -> list[File]:
        """Return the documents, downloaded and unpacked where needed."""
        return find_files(context, self._file_settings, _WANTED)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        check_installed()
        context.marks.add(DOCUMENTS_MARK)
        for file in self.files(context):
            if file.root:
                context.folders[file.name] = to_portable_path(file.path.parent), to_portable_path(file.root)
            yield Origin(file.name, unit="file"), self._load(file)

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        try:
            yield 0, _read_outline(piece, notes).to_record()
        except Drop as drop:
            yield 0, drop
        except RecursionError:
            yield 0, Invalid("nested too deeply")

    @property
    def _file_settings(self) -> FileSettings:
        return FileSettings.model_validate(self.settings.model_dump())

    def _load(self, file: File) -> Piece:
        """Return a file as a piece, whose format is its own and then the encoding that the job names."""
        with check_not_rewritten(file.name, file.path), open_bytes(file) as stream:
            data = stream.read(self.settings.max_record_bytes + 1)
        check_record_size(file.name, len(data), self._file_settings)
        name = DOCUMENT_FORMATS.get(file.suffix) or _sniff_format(data)
        if name is None:
            raise JobError(
                f"{file.name}: `use: documents` reads {', '.join(DOCUMENT_FORMATS)}, and not "
                f"{PurePosixPath(file.name).suffix or 'a file without a suffix'}."
            )
        return Piece(name if name in _BINARY_FORMATS else f"{name} {self.settings.encoding or ''}", data)


def check_installed() -> None:
    """Raise `JobError` unless the libraries of the `documents` extra are there."""
    if not all(map(find_spec, _LIBRARIES)):
        raise JobError("`use: documents` needs Headrace's `documents` extra: pip install '.[documents]'.")


def _sniff_format(data: bytes) -> str | None:
    """Recognise a PDF or a web page whose address has no suffix."""
    head = data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    return (
        "pdf" if head.startswith(b"%pdf") else "html" if head.startswith((b"<!doctype h", b"<html")) else None
    )


def _read_outline(piece: Piece, notes: Notes) -> Outline:
    from headrace.plugins.documents import html, markdown, pdf, word  # they need the extra

    name, _, encoding = piece.format.partition(" ")
    if name in _BINARY_FORMATS:
        return (pdf.read if name == "pdf" else word.read)(piece.data, notes)
    detected = detect_encoding(piece.data)
    if detected in ("utf-8", "cp1252") and encoding:  # as in other sources, a byte order mark beats the key
        detected = encoding
    notes[WINDOWS_1252_NOTE] += detected == "cp1252" and not encoding
    try:
        text = piece.data.decode(detected).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise Invalid(f"not {detected.upper()}", ENCODING_HINT) from None
    if "\0" in text.rstrip("\0"):
        raise Invalid("broken document", "it holds binary data, and not text")
    return {"markdown": markdown.read, "html": html.read, "text": markdown.read_plain}[name](text, notes)
