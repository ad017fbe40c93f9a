"""The parsed records of the music kind. Times are in quarter notes, and are not quantized until encoding."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

NOTE_DTYPE = np.dtype(
    [
        ("time", "<f8"),
        ("duration", "<f8"),
        ("pitch", "<i2"),
        ("velocity", "<i2"),
        ("instrument", "<i2"),
        ("anchor", "?"),
    ]
)
"""The layout of one note. `Track.notes` describes its fields."""

NoteArray = NDArray[Any]
"""A structured array of `NOTE_DTYPE`, shape `[notes]`."""

DRUMS = 128
"""The instrument number of drums, which follows General MIDI's programs 0 to 127."""

Metre = tuple[float, int, int]
"""A time signature as (time, numerator, denominator). A new bar starts at its time."""


class Track(Struct, array_like=True, gc=False):
    """A set of notes, on any number of instruments: the part to learn, or one accompaniment."""

    notes: bytes
    """The notes in any order, as packed little-endian structs of 23 bytes. `unpack_notes` turns them into a
    structured array, and its `tobytes()` turns that back. The fields of a note are, in order:

    - `time` (float64): its onset, in quarter notes from the start of the example;
    - `duration` (float64): its length in quarter notes, at most 260;
    - `pitch` (int16): its MIDI note number, from 0 to 127;
    - `velocity` (int16): its MIDI velocity, from 1 to 127;
    - `instrument` (int16): its General MIDI program, from 0 to 127, or 128 for drums;
    - `anchor` (bool): whether it is the note from which the descriptions apply.
    """
    tags: list[str] = []
    """Labels that `choose_accompaniments` selects by, and that the model never sees. A track of a MIDI file
    has its name and its instrument family, such as `bass`."""


class Example(Struct, array_like=True, gc=False):
    """One record of the music kind: the notes to learn, with their accompaniments and descriptions.

    An augmenter for music sets `record_type = Example`, and yields changed copies:

        def augment(self, record, rng):
            yield msgspec.structs.replace(record, tempo=record.tempo * rng.choice([0.9, 1.1]))

    After the augmenters, the descriptions are joined, the accompaniments are merged, and the notes are
    quantized and encoded. An example is then dropped if it has no note to learn, or any value that the
    vocabulary cannot hold: docs/reference/data/music.md lists the limits. The fields are stored by position,
    so their order is fixed.
    """

    id: str
    """The name in reports and batches. It need not be unique, and deduplication ignores it."""
    piece: str
    """The key of the held-out split: examples of one piece stay together. Deduplication ignores it."""
    descriptions: list[str]
    """The texts that the model is conditioned on, which are joined with spaces. There may be none."""
    example: Track
    """The notes to learn. Exactly one is the anchor: the descriptions apply from that note on."""
    accompaniments: list[Track]
    """The tracks that the model sees as context and is not trained on. They have no anchor."""
    metres: list[Metre]
    """The time signatures as (time, numerator, denominator), in order of time and with the first at 0."""
    tempo: float
    """The opening tempo, in quarter notes a minute."""
    tempo_changes: list[tuple[float, float]] = []
    """The later tempos as (time, factor), in order of time. Each is `factor` times `tempo`."""


def unpack_notes(data: bytes) -> NoteArray:
    """Return a writable copy of `Track.notes` as a structured array."""
    return np.frombuffer(data, NOTE_DTYPE).copy()


def merge_tracks(tracks: Iterable[Track]) -> Track:
    """Return one track with all notes and the distinct tags of `tracks`."""
    tracks = list(tracks)
    notes = b"".join(track.notes for track in tracks)
    tags = list(dict.fromkeys(tag for track in tracks for tag in track.tags))
    return Track(notes, tags)


def ensure_anchor(notes: NoteArray) -> NoteArray:
    """Make the earliest note the anchor, in place, unless there is an anchor already. Return `notes`."""
    if not notes["anchor"].any():
        order = np.lexsort([notes[name] for name in ("duration", "pitch", "instrument", "time")])
        notes["anchor"][order[0]] = True
    return notes
