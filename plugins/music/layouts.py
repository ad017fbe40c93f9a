"""Reads a raw example from JSON."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from headrace import plugin
from headrace.plugin import Drop, Invalid
from headrace.plugins.fields import keys_of
from headrace.plugins.music.records import DRUMS, NOTE, Example, Notes, Track, anchored

FIELDS = ("id", "piece", "descs", "example", "accomps", "example_tags", "accomp_tagss", "metre", "tempo")

_Small = Annotated[int, msgspec.Meta(ge=-9999, le=9999)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class _Note(msgspec.Struct):
    pitch: _Small
    time: float | None = None
    start: float | None = None
    duration: float | None = None
    end: float | None = None
    velocity: _Small = 64
    instrument: _Small | None = None
    program: _Small = 0
    is_drum: bool = False
    anchor: bool = msgspec.field(default=False, name="descriptionAnchor")


class _Raw(msgspec.Struct):
    id: str | int
    example: list[_Note]
    descs: list[str] | str = []
    accomps: list[list[_Note]] = []
    example_tags: list[str] = []
    accomp_tagss: list[list[str]] = []
    piece: str | int | None = None
    ticks_per_beat: _Positive = 1
    metre: str = "4/4"
    tempo: _Positive = 120


def parse_record(record: Mapping[str, Any], notes: plugin.Notes) -> Example:
    if "example" not in record:
        raise Invalid("unknown layout", f"{keys_of(record)}, and no `example`")
    try:
        raw = msgspec.convert({key: value for key, value in record.items() if value is not None}, _Raw)
    except msgspec.ValidationError as error:
        raise Invalid("malformed example", str(error)) from None
    metre = re.fullmatch(r"(\d{1,3})/(\d{1,3})", raw.metre.strip())
    if not metre:
        raise Invalid("malformed example", f"{raw.id}: the metre {raw.metre!r} is not written as 3/4")
    if raw.accomp_tagss and len(raw.accomp_tagss) != len(raw.accomps):
        raise Invalid("malformed example", f"{raw.id}: `accomp_tagss` needs a list for each of `accomps`")
    example, *others = (_notes(each, raw, notes) for each in (raw.example, *raw.accomps))
    anchors = [int(each["anchor"].sum()) for each in (example, *others)]
    if anchors[0] > 1 or anchors[0] != sum(
        note.anchor for each in (raw.example, *raw.accomps) for note in each
    ):
        raise Invalid("bad anchor", f"{raw.id}: only one note may be the anchor, a sounding one of `example`")
    if not len(example):
        raise Drop("no notes", str(raw.id))
    tags = raw.accomp_tagss or [[] for _ in others]
    return Example(
        str(raw.id),
        str(raw.id if raw.piece is None else raw.piece),
        [raw.descs] if isinstance(raw.descs, str) else raw.descs,
        Track(anchored(example).tobytes(), raw.example_tags),
        [Track(each.tobytes(), own) for each, own in zip(others, tags, strict=True)],
        [(0.0, int(metre[1]), int(metre[2]))],
        raw.tempo,
    )


def _notes(listed: list[_Note], raw: _Raw, notes: plugin.Notes) -> Notes:
    rows = []
    for note in listed:
        time = note.start if note.time is None else note.time
        duration = note.duration if note.end is None or time is None else note.end - time
        if time is None or duration is None or not (0 <= time < 1e12 and 0 <= duration < 1e12):
            cause = "a note needs a `time` and a `duration` or `end`, and none may be negative"
            raise Invalid("malformed example", f"{raw.id}: {cause}")
        instrument = DRUMS if note.is_drum else note.program if note.instrument is None else note.instrument
        if duration:
            rows.append(
                (
                    time / raw.ticks_per_beat,
                    duration / raw.ticks_per_beat,
                    note.pitch,
                    note.velocity,
                    instrument,
                    note.anchor,
                )
            )
    notes["notes of zero length, left out"] += len(listed) - len(rows)
    return np.array(rows, NOTE)
