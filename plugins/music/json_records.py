"""Validates a JSON record, and turns it into an `Example`. docs/reference/data/music.md has the layout."""

import re
from typing import Annotated

import msgspec
import numpy as np

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.fields import RawRecord
from headrace.plugins.music.records import DRUMS, NOTE_DTYPE, Example, NoteArray, Track, ensure_anchor
from headrace.strings.literals import decode_cell

FIELDS = ("id", "piece", "descs", "example", "accomps", "example_tags", "accomp_tagss", "metre", "tempo")
"""The keys that a source's `fields` may map."""

_LIST_KEYS = ("descs", "example", "accomps", "example_tags", "accomp_tagss")

# This only keeps a value within the int16 of `NOTE_DTYPE`. The ranges of MIDI are checked during encoding.
_SmallInt = Annotated[int, msgspec.Meta(ge=-9999, le=9999)]
_PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class _RawNote(msgspec.Struct):
    """A note as the user writes it. It needs `time` or `start`, and `duration` or `end`."""

    pitch: _SmallInt
    time: float | None = None
    start: float | None = None
    duration: float | None = None
    end: float | None = None
    velocity: _SmallInt = 64
    instrument: _SmallInt | None = None
    program: _SmallInt = 0
    is_drum: bool = False
    is_anchor: bool = msgspec.field(default=False, name="descriptionAnchor")


class _RawExample(msgspec.Struct):
    """A record as the user writes it. `accomp_tagss` has a list of tags for each of `accomps`."""

    id: str | int
    example: list[_RawNote]
    descs: list[str] | str = []
    accomps: list[list[_RawNote]] = []
    example_tags: list[str] = []
    accomp_tagss: list[list[str]] = []
    piece: str | int | None = None
    ticks_per_beat: _PositiveFloat = 1
    metre: str = "4/4"
    tempo: _PositiveFloat = 120


def parse_json_record(record: RawRecord, notes: Notes) -> Example:
    """Return the record as an `Example`. Raise `Invalid` if it is malformed, or `Drop` if it is empty."""
    if not record.find(["example"]):
        raise Invalid("unknown layout", f"{record.describe()}, and no `{record.spell('example')}`")
    values = {key: record.pop(key) for key in _RawExample.__struct_fields__ if record.find([key])}
    values |= {key: decode_cell(values[key]) for key in _LIST_KEYS if key in values}
    try:
        raw = msgspec.convert(
            {key: value for key, value in values.items() if value != "" or key == "descs"},
            _RawExample,
            strict=False,
        )
    except msgspec.ValidationError as error:
        raise Invalid("malformed example", str(error)) from None
    record.track_items(values["example"], "example", "[]", _RawNote.__struct_encode_fields__)
    for track in values.get("accomps") or ():
        record.track_items(track, "accomps", "[][]", _RawNote.__struct_encode_fields__)
    metre = re.fullmatch(r"(\d{1,3})/(\d{1,3})", raw.metre.strip())
    if not metre:
        raise Invalid("malformed example", f"{raw.id}: the metre {raw.metre!r} is not written as 3/4")
    if raw.accomp_tagss and len(raw.accomp_tagss) != len(raw.accomps):
        raise Invalid("malformed example", f"{raw.id}: `accomp_tagss` needs a list for each of `accomps`")

    raw_tracks = (raw.example, *raw.accomps)
    example, *accompaniments = (_parse_notes(raw_notes, raw, notes) for raw_notes in raw_tracks)
    # The two counts differ if an anchor is in an accompaniment, or was left out for its zero length.
    num_anchors = int(example["anchor"].sum())
    num_raw_anchors = sum(note.is_anchor for raw_notes in raw_tracks for note in raw_notes)
    if num_anchors > 1 or num_anchors != num_raw_anchors:
        raise Invalid("bad anchor", f"{raw.id}: only one note may be the anchor, a sounding one of `example`")
    if not len(example):
        raise Drop("no notes", str(raw.id))

    accompaniment_tags = raw.accomp_tagss or [[] for _ in accompaniments]
    return Example(
        id=str(raw.id),
        piece=str(raw.id if raw.piece is None else raw.piece),
        descriptions=[raw.descs] if isinstance(raw.descs, str) else raw.descs,
        example=Track(ensure_anchor(example).tobytes(), raw.example_tags),
        accompaniments=[
            Track(array.tobytes(), tags)
            for array, tags in zip(accompaniments, accompaniment_tags, strict=True)
        ],
        metres=[(0.0, int(metre[1]), int(metre[2]))],
        tempo=raw.tempo,
    )


def _parse_notes(raw_notes: list[_RawNote], raw: _RawExample, notes: Notes) -> NoteArray:
    """Convert one track of `raw` to times in quarter notes. Notes of zero length are left out and counted."""
    rows = []
    for note in raw_notes:
        time = note.start if note.time is None else note.time
        duration = note.duration if note.end is None or time is None else note.end - time
        if time is None or duration is None or not (0 <= time < 1e12 and 0 <= duration < 1e12):
            cause = "a note needs a `time` and a `duration` or `end`, and none may be negative"
            raise Invalid("malformed example", f"{raw.id}: {cause}")
        if not duration:
            continue
        instrument = note.program if note.instrument is None else note.instrument
        rows.append(
            (
                time / raw.ticks_per_beat,
                duration / raw.ticks_per_beat,
                note.pitch,
                note.velocity,
                DRUMS if note.is_drum else instrument,
                note.is_anchor,
            )
        )
    notes["notes of zero length, left out"] += len(raw_notes) - len(rows)
    return np.array(rows, NOTE_DTYPE)
