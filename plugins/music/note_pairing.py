"""Repairs the MIDI note events that `symusic` would pair wrongly, and counts those that it silently skips.

Some programs write a zero-length note's note-off before its note-on. Paired first in, first out, that note-on
would take the next note's note-off, and so stretch every later note of its pitch.
"""

import re
from collections.abc import Iterator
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


class RepairResult(NamedTuple):
    """The result of `repair_note_pairs`."""

    data: bytes
    """The repaired file."""
    num_reversed: int
    """The number of zero-length notes that were removed, because their note-off came first."""
    num_unterminated: int
    """The number of note-ons that no note-off ends."""


class _NoteEvents(NamedTuple):
    """Note-ons and note-offs in the order of the file. Each field has the shape `[events]`."""

    times: NDArray[np.int64]
    """In the file's ticks, from the start of the track."""
    keys: NDArray[np.int64]
    """`channel << 7 | pitch`. Only events with the same key can pair up."""
    signs: NDArray[np.int64]
    """1 for a note-on, and -1 for a note-off."""
    velocity_offsets: NDArray[np.int64]
    """The offset of the event's velocity byte in the file."""


def repair_note_pairs(data: bytes) -> RepairResult:
    """Remove the zero-length notes of a MIDI file whose note-off precedes their note-on.

    A note-off is stray if its key is not sounding. A note-on at the time of a stray note-off gets velocity 0,
    which makes it a note-off too, provided that the rest of the track has too few note-offs for its key.
    That condition spares the files that send a note-off before every note-on as a precaution.
    """
    repaired = bytearray(data)
    num_reversed = num_unterminated = 0
    for start, end in _find_tracks(data):
        runs = list(_scan_note_events(data, start, end))
        if not runs:
            continue
        events = _NoteEvents(*map(np.concatenate, zip(*runs, strict=True)))
        balances = np.bincount(events.keys, events.signs)
        # If every key's events pair up, its number of sounding notes ends at 0 and never falls below 0.
        signs_by_key = events.signs[np.argsort(events.keys, kind="stable")]
        if not balances.any() and not (np.cumsum(signs_by_key) < 0).any():
            continue

        # By key. The balance is the note-ons less the note-offs, from the current event to the track's end.
        num_sounding: dict[int, int] = {}
        stray_off_times: dict[int, int] = {}
        remaining_balance = balances.astype(int).tolist()
        for time, key, sign, velocity_offset in zip(*(column.tolist() for column in events), strict=True):
            is_note_on = sign > 0
            stray_off_time = stray_off_times.pop(key, None) if is_note_on else None
            if stray_off_time == time and remaining_balance[key] > 0:
                repaired[velocity_offset] = 0
                num_reversed += 1
            elif is_note_on or num_sounding.get(key):
                num_sounding[key] = num_sounding.get(key, 0) + sign
            else:
                stray_off_times[key] = time
            remaining_balance[key] -= sign
        num_unterminated += sum(num_sounding.values())
    return RepairResult(bytes(repaired), num_reversed, num_unterminated)


def _find_tracks(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of the events in each `MTrk` chunk."""
    offset = 0
    while offset + 8 <= len(data):
        end = offset + 8 + int.from_bytes(data[offset + 4 : offset + 8])
        if data.startswith(b"MTrk", offset):
            yield offset + 8, min(end, len(data))
        offset = end


def _scan_note_events(data: bytes, offset: int, end: int) -> Iterator[_NoteEvents]:
    """Yield a track's note events, a run at a time, up to its end or its first malformed event.

    Most events have two data bytes, and each run of those is parsed at once with NumPy. In a run, the bytes
    below 128 come in threes: the last byte of a delta time, and the two data bytes. Other events are skipped
    one by one.
    """
    time = running_status = 0
    while header := _EVENT_HEADER_PATTERN.match(data, offset, end):
        status = header[2][0] if header[2] else running_status
        if status >= 0xF0:  # a system or meta event, which states its length; a meta event has its type first
            length = _VARINT_PATTERN.match(data, header.end() + (status == 0xFF), end)
            time += _decode_varint(header[1])
            offset = length.end() + _decode_varint(length[0]) if length else end
        elif 0xC0 <= status < 0xE0:  # a program change or channel pressure, which has one data byte
            time += _decode_varint(header[1])
            offset = header.end() + 1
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
            yield _NoteEvents(times[is_note], keys[is_note], signs[is_note], offset + velocity_at[is_note])
            time = int(times[-1])
            offset = run.end()
            running_status = int(statuses[-1])
        else:
            return


def _decode_varint(data: bytes) -> int:
    return sum((byte & 127) << 7 * index for index, byte in enumerate(reversed(data)))
