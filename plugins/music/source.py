"""The `midi` source, which reads MIDI files if a path has any, and otherwise acts as the `files` source."""

from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, StrictInt, field_validator

from headrace.errors import JobError
from headrace.plugin import Drop, Notes, Origin, Piece, SourceContext
from headrace.plugins.music.midi import require_symusic
from headrace.plugins.music.midi_records import (
    BUILTIN_PLACEHOLDERS,
    PLACEHOLDER_PATTERN,
    MidiFile,
    parse_midi_file,
)
from headrace.plugins.sources import formats
from headrace.plugins.sources.discovery import find_files
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_record_size, open_bytes
from headrace.settings.base import suggest
from headrace.shards.unread import NOTE_PREFIX
from headrace.strings.keys import to_snake_case
from headrace.strings.literals import decode_cell

MIDI_FORMAT = "midi"
"""The `Piece.format` of a `MidiFile`, and the mark by which `headrace init` learns that a source has any."""

_MIDI_SUFFIXES = (".mid", ".midi", ".kar")


class MidiSettings(FileSettings):
    """The keys of a `midi` source."""

    example_tracks: Annotated[list[StrictInt | dict[Literal["program"], int] | str], Field(min_length=1)] = (
        Field(default=[0])
    )
    """The tracks to learn. Each is a name, an index from 0 among the tracks that have notes, or `{program:
    N}`. Every other track is an accompaniment, tagged with its name and its instrument family, such as `bass`
    or `drums`."""
    description: list[str] = Field(default_factory=list)
    """One or more format strings for a file's descriptions, such as `"{name} by {artist}"`. Default: the
    sidecar's column of that name, else from the file."""
    sidecar: str | None = None
    """A table or JSONL file with a row of metadata for each MIDI file, inside the source or beside the
    job."""
    sidecar_key: str | None = None
    """The sidecar's column that holds each file's name or path. The suffix and leading zeros are ignored.
    Default: its first column."""

    @field_validator("example_tracks", "description", mode="before", json_schema_input_type=Any)
    @classmethod
    def _wrap_in_list(cls, value: object) -> object:
        values = value if isinstance(value, list) else [value]
        if {} in values:
            raise ValueError("expected a name, a number or {program: N}.")
        return values


class Midi(Files):
    """For music: reads MIDI files and their descriptions, or examples as JSON records."""

    Settings = MidiSettings
    general = False
    part_bytes = 1 << 17  # small, because MIDI is dense and augmentation multiplies it

    def check(self, context: SourceContext) -> None:
        require_symusic()
        super().check(context)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        """Yield one piece for each MIDI file, with its sidecar row. Without MIDI files, defer to `Files`."""
        # This search has its own notes, since `Files.cut` would count the same ones again.
        search_context = SourceContext(context.path, context.folder, context.store, Notes())
        search_settings = self.settings.model_copy(update={"include": self.settings.include or "*"})
        all_files = find_files(search_context, search_settings)
        midi_files = [file for file in all_files if file.suffix in _MIDI_SUFFIXES]
        if not midi_files:
            yield from super().cut(context)
            return
        context.marks.add(MIDI_FORMAT)
        sidecar = _Sidecar(self.settings, context, all_files)
        templates = _resolve_templates(self.settings, sidecar.columns)
        context.notes["files that are not MIDI by their name, skipped"] += (
            len(all_files) - len(midi_files) - sidecar.is_inside_source
        )
        used = {sidecar.key_column, "piece", *PLACEHOLDER_PATTERN.findall(" ".join(templates))}
        for file in midi_files:
            with open_bytes(file) as stream:
                data = stream.read(self.settings.max_record_bytes + 1)
            check_record_size(file.name, len(data), self.settings)
            row = sidecar.find_row(file)
            context.notes["files without a row in the sidecar"] += bool(self.settings.sidecar) and row is None
            context.notes.update(f"{NOTE_PREFIX}sidecar.{column}" for column in (row or {}).keys() - used)
            midi = MidiFile(PurePosixPath(file.name).stem, data, self.settings.example_tracks, templates, row)
            yield Origin(file.name, unit="file"), Piece(MIDI_FORMAT, msgspec.msgpack.encode(midi))
        if self.settings.sidecar and not any(map(sidecar.find_row, midi_files)):
            raise JobError(
                f"{self.settings.sidecar}: no value in its column '{sidecar.key_column}' names a file, such "
                f"as '{PurePosixPath(midi_files[0].name).stem}'. Name the right column with `sidecar_key`."
            )

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        """Yield a MIDI file's `Example`, or its `Drop`. Any other piece gives its raw records."""
        if piece.format != MIDI_FORMAT:
            yield from formats.read(piece)
            return
        try:
            yield 0, parse_midi_file(msgspec.msgpack.decode(piece.data, type=MidiFile), notes)
        except Drop as drop:
            yield 0, drop


class _Sidecar:
    """The table with a row of metadata for each MIDI file. It is empty if the source has no `sidecar`."""

    def __init__(self, settings: MidiSettings, context: SourceContext, source_files: list[File]) -> None:
        self.key_column = settings.sidecar_key and to_snake_case(settings.sidecar_key)
        self.columns: dict[str, None] = {}  # an ordered set
        self.is_inside_source = False
        self._rows: dict[str, dict[str, str]] = {}
        name = settings.sidecar
        if not name:
            return
        matches = [file for file in source_files if f"/{file.name}".endswith(f"/{name}")]
        self.is_inside_source = bool(matches)
        sidecar_file = matches[0] if matches else File(name, context.folder / name)
        for origin, row in _read_rows(sidecar_file, settings):
            self.columns |= dict.fromkeys(row)
            key = self.key_column = self.key_column or next(iter(row), "")
            if key not in row:
                raise JobError(f"{origin}: it lacks the column '{key}'. {suggest(key, row)}")
            first_row = self._rows.setdefault(_normalize_name(row[key]), row)
            if first_row != row:
                raise JobError(f"{origin}: an earlier row also describes '{row[key]}'.")

    def find_row(self, file: File) -> dict[str, str] | None:
        """Return the row whose key matches the most trailing components of the file's path, if any does."""
        parts = _normalize_name(file.name).split("/")
        for start in range(len(parts)):
            if row := self._rows.get(_normalize_name("/".join(parts[start:]))):
                return row
        return None


def _resolve_templates(settings: MidiSettings, columns: Collection[str]) -> list[str]:
    """Return the source's description templates. Raise `JobError` if a placeholder can never have a value."""
    templates = settings.description
    if not templates and "description" in columns:
        templates = ["{description}"]
    if settings.sidecar and not templates:
        raise JobError(
            f"{settings.sidecar} has no column 'description'. "
            "Give the source a `description` with {COLUMN} in it."
        )
    # Placeholders are normalized as the sidecar's column names are.
    templates = [
        PLACEHOLDER_PATTERN.sub(lambda match: f"{{{to_snake_case(match[1])}}}", text) for text in templates
    ]
    available = [*columns, *BUILTIN_PLACEHOLDERS]
    for template in templates:
        for name in PLACEHOLDER_PATTERN.findall(template):
            if name not in available:
                raise JobError(f"description: there is no value '{name}'. {suggest(name, available)}")
    return templates


def _read_rows(file: File, settings: MidiSettings) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the origin of each row of a sidecar, and its non-null values as text, by normalized column."""
    file_settings = FileSettings(encoding=settings.encoding, sheet=settings.sheet)
    for origin, piece in formats.cut(file, file_settings, Notes()):
        for line, row in formats.read(piece):
            if not isinstance(row, dict):
                cause = f"{row.reason}: {row.detail}" if isinstance(row, Drop) else "it is not an object"
                raise JobError(f"{origin.at(line)}: {cause}.")
            values = {to_snake_case(key): _to_text(value) for key, value in row.items() if value is not None}
            yield origin.at(line), values


def _to_text(value: object) -> str:
    if isinstance(value, str) and value.startswith(("['", '["')):  # and not a title such as `[1]`
        value = decode_cell(value)
    return ", ".join(map(_to_text, value)) if isinstance(value, list) else str(value).strip()


def _normalize_name(name: str) -> str:
    """Strip a file name's MIDI suffix, and the leading zeros that a spreadsheet would strip from `007`."""
    path = PurePosixPath(name.replace("\\", "/"))
    name = str(path.with_suffix("") if path.suffix.lower() in _MIDI_SUFFIXES else path)
    return str(int(name)) if name.isdecimal() else name
