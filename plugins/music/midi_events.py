"""Scans the bytes of a MIDI file for the events that `symusic` does not expose as they are written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A variable-length quantity, such as a delta time: 7 bits a byte, with the top bit set in all but the last.
_VARINT = rb"[\x80-\xff]{0,3}[\x00-\x7f]"
_VARINT_PATTERN = re.compile(_VARINT)
# An event's delta time and its status byte, which is left out under running status.
_EVENT_HEADER_PATTERN = re.compile(rb"(%s)([\x80-\xff]?)" % _VARINT)
# A run of events that have two data bytes each, as note-ons and note-offs do.
_RUN_PATTERN = re.compile(rb"(?:%s[\x80-\xbf\xe0-\xef]?[\x00-\x7f]{2})++" % _VARINT)
_PORT_EVENT = b"\x21\x01"  # the type and length of the meta event that names a track's port


class NoteEvents(NamedTuple):
    """Note-ons and note-offs in the order of the file. Each field has the shape `[events]`."""

    times: NDArray[np.int64]
    """In the file's ticks, from the start of the track."""
    keys: NDArray[np.int64]
    """`channel << 7 | pitch`. Only events with the same key can pair up."""
    signs: NDArray[np.int64]
    """1 for a note-on, and -1 for a note-off."""
    velocity_offsets: NDArray[np.int64]
    """The offset of the event's velocity byte in the file."""


class ProgramChange(NamedTuple):
    time: int
    channel: int
    offset: int
    """Of the program's byte in the file."""


@dataclass
class TrackEvents:
    """What one `MTrk` chunk holds. Its events are the bytes from `start` to `end`."""

    start: int
    end: int
    port: int = 0
    """Each port has 16 channels of its own."""
    note_runs: list[NoteEvents] = field(default_factory=list)
    programs: list[ProgramChange] = field(default_factory=list)


def scan_tracks(data: bytes) -> list[TrackEvents]:
    """Return the events of each track."""
    return [_scan_track(data, start, end) for start, end in _find_tracks(data)]


def _find_tracks(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of the events in each `MTrk` chunk."""
    offset = 0
    while offset + 8 <= len(data):
        end = offset + 8 + int.from_bytes(data[offset + 4 : offset + 8])
        if data.startswith(b"MTrk", offset):
            yield offset + 8, min(end, len(data))
        offset = end


def _scan_track(data: bytes, offset: int, end: int) -> TrackEvents:
    """Scan a track up to its end or its first malformed event.

    Most events have two data bytes, and each run of those is parsed at once with NumPy. In a run, the bytes
    below 128 come in threes: the last byte of a delta time, and the two data bytes. Other events are read
    one by one.
    """
    track = TrackEvents(offset, end)
    time = running_status = 0
    while header := _EVENT_HEADER_PATTERN.match(data, offset, end):
        status = header[2][0] if header[2] else running_status
        if status >= 0xF0:  # a system or meta event, which states its length; a meta event has its type first
            length = _VARINT_PATTERN.match(data, header.end() + (status == 0xFF), end)
            time += _decode_varint(header[1])
            offset = length.end() + _decode_varint(length[0]) if length else end
            if status == 0xFF and data.startswith(_PORT_EVENT, header.end()) and offset <= end:
                track.port = data[offset - 1]
        elif 0xC0 <= status < 0xE0:  # a program change or channel pressure, which has one data byte
            time += _decode_varint(header[1])
            offset = header.end() + 1
            if status < 0xD0 and offset <= end:
                track.programs.append(ProgramChange(time, status & 15, offset - 1))
            running_status = status
        elif run := _RUN_PATTERN.match(data, offset, end):
            raw = np.frombuffer(data, np.uint8, run.end() - offset, offset).astype(np.int64)
            # Offsets into `raw`. The names of the data bytes are those of a note event.
            delta_end_at, pitch_at, velocity_at = np.flatnonzero(raw < 128).reshape(-1, 3).T
            deltas = raw[delta_end_at]
            num_leading_bytes = delta_end_at - np.append(0, velocity_at[:-1] + 1)
            for back in range(1, int(num_leading_bytes.max()) + 1):
                deltas += (raw[delta_end_at - back] & 127) * (num_leading_bytes >= back) << 7 * back
            times = time + np.cumsum(deltas)
            # The latest status byte of each event, or 0 while the status from before the run still holds.
            status_at = np.maximum.accumulate((pitch_at - 1) * (pitch_at - 1 > delta_end_at))
            statuses = np.where(status_at > 0, raw[status_at], running_status)
            keys = (statuses & 15) << 7 | raw[pitch_at]
            signs = np.where((statuses >> 4 == 9) & (raw[velocity_at] > 0), 1, -1)
            is_note = statuses >> 5 == 4  # 0x80 to 0x9F
            track.note_runs.append(
                NoteEvents(times[is_note], keys[is_note], signs[is_note], offset + velocity_at[is_note])
            )
            time = int(times[-1])
            offset = run.end()
            running_status = int(statuses[-1])
        else:
            break
    return track


def _decode_varint(data: bytes) -> int:
    return sum((byte & 127) << 7 * index for index, byte in enumerate(reversed(data)))
