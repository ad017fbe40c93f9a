"""The source for music. It reads MIDI files where it finds any, and else does as `files` does."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, StrictInt, field_validator

from headrace.errors import JobError
from headrace.plugin import Drop, Notes, Origin, Piece, SourceContext
from headrace.plugins.fields import plain_key
from headrace.plugins.music.files import FACTS, PLACE, MidiFile, example_of
from headrace.plugins.music.midi import require_symusic
from headrace.plugins.sources import formats
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.finding import find_files
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_size, open_bytes
from headrace.settings.base import suggest

MIDI = "midi"

_SUFFIXES = (".mid", ".midi", ".kar")


class MidiSettings(FileSettings):
    example_tracks: Annotated[list[StrictInt | dict[Literal["program"], int] | str], Field(min_length=1)] = (
        Field(default=[0])
    )
    """The tracks to learn: names, places among the tracks with notes, or `{program: N}`. Each other track is
    an accompaniment, tagged with its name and its family, such as `bass` or `drums`."""
    description: list[str] = Field(default_factory=list)
    """One or more formats, such as `"{name} by {artist}"`. Default: the sidecar's column of that name, else
    from the file."""
    sidecar: str | None = None
    """A table or JSONL file with a row for each MIDI file, inside the source or beside the job."""
    sidecar_key: str | None = None
    """The column that holds a file's name or path. The suffix and leading zeros do not matter. Default: its
    first column."""

    @field_validator("example_tracks", "description", mode="before", json_schema_input_type=Any)
    @classmethod
    def _listed(cls, value: object) -> object:
        values = value if isinstance(value, list) else [value]
        if {} in values:
            raise ValueError("expected a name, a number or {program: N}.")
        return values


class Midi(Files):
    """For music: MIDI files with their descriptions, or raw examples as JSONL."""

    Settings = MidiSettings
    general = False
    part_bytes = 1 << 17  # MIDI is dense, and variants multiply it

    def check(self, context: SourceContext) -> None:
        require_symusic()
        super().check(context)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        every = self.settings.model_copy(update={"include": self.settings.include or "*"})
        found = find_files(SourceContext(context.path, context.folder, context.store, Notes()), every)
        files = [file for file in found if file.suffix in _SUFFIXES]
        if not files:
            yield from super().cut(context)
            return
        context.marks.add(MIDI)
        rows = _Sidecar(self.settings, context, found)
        context.notes["files that are not MIDI by their name, skipped"] += (
            len(found) - len(files) - rows.among_files
        )
        for file in files:
            with open_bytes(file) as stream:
                data = stream.read(self.settings.max_record_bytes + 1)
            check_size(file.name, len(data), self.settings)
            name, row = PurePosixPath(file.name).stem, rows.of(file)
            context.notes["files without a row in the sidecar"] += bool(self.settings.sidecar) and row is None
            midi = MidiFile(name, data, self.settings.example_tracks, rows.formats, row)
            yield Origin(file.name, unit="file"), Piece(MIDI, msgspec.msgpack.encode(midi))
        if self.settings.sidecar and not any(map(rows.of, files)):
            raise JobError(
                f"{self.settings.sidecar}: no value in its column '{rows.key}' names a file, such as "
                f"'{PurePosixPath(files[0].name).stem}'. Name the right column with `sidecar_key`."
            )

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        if piece.format != MIDI:
            yield from formats.read(piece)
            return
        try:
            yield 0, example_of(msgspec.msgpack.decode(piece.data, type=MidiFile), notes)
        except Drop as why:
            yield 0, why


class _Sidecar:
    """A table with a row for each file, whose values fill the formats of the descriptions."""

    def __init__(self, settings: MidiSettings, context: SourceContext, found: list[File]) -> None:
        self._rows: dict[str, dict[str, str]] = {}
        self.key, self.among_files = settings.sidecar_key and plain_key(settings.sidecar_key), False
        columns: dict[str, None] = {}
        if name := settings.sidecar:
            inside = [file for file in found if f"/{file.name}".endswith(f"/{name}")]
            self.among_files = bool(inside)
            for origin, row in _records(inside[0] if inside else File(name, context.folder / name), settings):
                columns |= dict.fromkeys(row)
                self.key = self.key or next(iter(row), "")
                if self.key not in row:
                    raise JobError(f"{origin}: it lacks the column '{self.key}'. {suggest(self.key, row)}")
                if self._rows.setdefault(_plain(row[self.key]), row) != row:
                    raise JobError(f"{origin}: an earlier row also describes '{row[self.key]}'.")
        formats = settings.description or (["{description}"] if "description" in columns else [])
        self.formats = [PLACE.sub(lambda found: f"{{{plain_key(found[1])}}}", each) for each in formats]
        if name and not self.formats:
            raise JobError(
                f"{name} has no column 'description'. Give the source a `description` with {{COLUMN}} in it."
            )
        for wanted in {wanted for each in self.formats for wanted in PLACE.findall(each)} - {
            *columns,
            *FACTS,
        }:
            raise JobError(
                f"description: there is no value '{wanted}'. {suggest(wanted, [*columns, *FACTS])}"
            )

    def of(self, file: File) -> dict[str, str] | None:
        """A row names a file by any end of its path, the longest first."""
        parts = _plain(file.name).split("/")
        names = (_plain("/".join(parts[start:])) for start in range(len(parts)))
        return next(filter(None, map(self._rows.get, names)), None)


def _records(file: File, settings: MidiSettings) -> Iterator[tuple[str, dict[str, str]]]:
    for origin, piece in formats.cut(
        file, FileSettings(encoding=settings.encoding, sheet=settings.sheet), Notes()
    ):
        for line, row in formats.read(piece):
            if not isinstance(row, dict):
                cause = f"{row.reason}: {row.detail}" if isinstance(row, Drop) else "it is not an object"
                raise JobError(f"{origin.at(line)}: {cause}.")
            yield (
                origin.at(line),
                {plain_key(key): _text(value) for key, value in row.items() if value is not None},
            )


def _text(value: object) -> str:
    return ", ".join(map(_text, value)) if isinstance(value, list) else str(value).strip()


def _plain(name: str) -> str:
    """Without its suffix, and without the zeros that a spreadsheet takes from `007`."""
    path = PurePosixPath(name.replace("\\", "/"))
    name = str(path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path)
    return str(int(name)) if name.isdecimal() else name
