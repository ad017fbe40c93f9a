"""Music's records. Times are in quarter notes, and exact until a record is encoded."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Notes = NDArray[Any]
"""A structured array of `NOTE`."""

NOTE = np.dtype(
    [
        ("time", "<f8"),
        ("duration", "<f8"),
        ("pitch", "<i2"),
        ("velocity", "<i2"),
        ("instrument", "<i2"),
        ("anchor", "?"),
    ]
)
DRUMS = 128
"""The instrument that follows General MIDI's 128 programs."""

Metre = tuple[float, int, int]
"""(the time at which it starts a bar, numerator, denominator)"""


def notes_of(data: bytes) -> Notes:
    """A copy, which may be changed."""
    return np.frombuffer(data, NOTE).copy()


class Track(Struct, array_like=True, gc=False):
    notes: bytes
    tags: list[str] = []


class Example(Struct, array_like=True, gc=False):
    id: str
    piece: str
    """Examples of one piece fall in the same split."""
    descriptions: list[str]
    example: Track
    """The notes to learn. Exactly one is the anchor, from which on the description applies."""
    accompaniments: list[Track]
    metres: list[Metre]
    """In order, the first at time 0."""
    tempo: float
    """Quarter notes a minute."""


def merged(tracks: Iterable[Track]) -> Track:
    tracks = list(tracks)
    return Track(
        b"".join(track.notes for track in tracks),
        list(dict.fromkeys(t for each in tracks for t in each.tags)),
    )


def anchored(notes: Notes) -> Notes:
    """Makes the first note the anchor, unless one is."""
    if not notes["anchor"].any():
        notes["anchor"][
            np.lexsort([notes[name] for name in ("duration", "pitch", "instrument", "time")])[0]
        ] = True
    return notes
