"""Repairs the MIDI note events that `symusic` would pair wrongly, and counts those that it silently skips.

Some programs write a zero-length note's note-off before its note-on. Paired first in, first out, that note-on
would take the next note's note-off, and so stretch every later note of its pitch.
"""

from typing import NamedTuple

import numpy as np

from headrace.plugins.music.midi_events import NoteEvents, TrackEvents


class RepairResult(NamedTuple):
    """The result of `repair_note_pairs`."""

    data: bytes
    """The repaired file."""
    num_reversed: int
    """The number of zero-length notes that were removed, because their note-off came first."""
    num_unterminated: int
    """The number of note-ons that no note-off ends."""


def repair_note_pairs(data: bytes, tracks: list[TrackEvents]) -> RepairResult:
    """Remove the zero-length notes of a MIDI file whose note-off precedes their note-on.

    A note-off is stray if its key is not sounding. A note-on at the time of a stray note-off gets velocity 0,
    which makes it a note-off too, provided that the rest of the track has too few note-offs for its key.
    That condition spares the files that send a note-off before every note-on as a precaution.
    """
    repaired = bytearray(data)
    num_reversed = num_unterminated = 0
    for track in tracks:
        if not track.note_runs:
            continue
        events = NoteEvents(*map(np.concatenate, zip(*track.note_runs, strict=True)))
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
