"""Finds the instrument of each note. In MIDI it belongs to the note's channel, whichever track has set it.

`symusic` keeps programs by track, splits a track wherever its program changes, and tells neither a note's
channel nor its track. So it is given each track alone, in a copy whose programs are their channels' numbers.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.plugins.music.midi_events import TrackEvents

_INDEPENDENT_TRACKS = b"\0\2"  # in format 2, each track is a piece of its own
_LABELS = b"".join(bytes([0, 0xC0 | channel, channel]) for channel in range(16))


def isolate_track(data: bytes, track: TrackEvents) -> bytes:
    """Return a MIDI file of one track, in which each channel's program is always the channel's number."""
    events = bytearray(data[track.start : track.end])
    for change in track.programs:
        events[change.offset - track.start] = change.channel
    header = b"MThd\0\0\0\6\0\0\0\1" + data[12:14]
    return header + b"MTrk" + (len(_LABELS) + len(events)).to_bytes(4) + _LABELS + events


class Channels:
    """The program changes of all tracks of a MIDI file."""

    def __init__(self, data: bytes, tracks: list[TrackEvents]) -> None:
        is_shared = data[8:10] != _INDEPENDENT_TRACKS
        self._ports = [track.port if is_shared else number for number, track in enumerate(tracks)]
        self._changes: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
        """By port and channel, the (time, track, program) of each change."""
        for number, track in enumerate(tracks):
            for time, channel, offset in track.programs:
                self._changes[self._ports[number], channel].append((time, number, data[offset] & 127))

    def find_programs(self, track: int, channel: int, times: NDArray[Any]) -> NDArray[np.int64]:
        """Return the channel's program at each time. Of simultaneous changes, the track's own holds."""
        changes = sorted(
            self._changes[self._ports[track], channel], key=lambda each: (each[0], each[1] == track)
        )
        change_times, _, programs = np.array([(-1, track, 0), *changes]).T
        found: NDArray[np.int64] = programs[np.searchsorted(change_times, times, side="right") - 1]
        return found
