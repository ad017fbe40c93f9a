"""Reads and writes MIDI files with `symusic`."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.plugins.music.channels import Channels, isolate_track
from headrace.plugins.music.decoding import DecodedNote
from headrace.plugins.music.key_names import key_signature_name
from headrace.plugins.music.midi_events import scan_tracks
from headrace.plugins.music.note_pairing import repair_note_pairs
from headrace.plugins.music.records import DRUMS, NOTE_DTYPE, Metre, NoteArray
from headrace.plugins.music.vocabulary import TICKS_PER_QUARTER

# General MIDI has 16 families of 8 programs each, and `DRUMS` follows them.
_INSTRUMENT_FAMILIES = (
    *("piano", "tuned percussion", "organ", "guitar", "bass", "strings", "ensemble", "brass", "reed", "pipe"),
    *("synth lead", "synth pad", "synth effects", "folk instrument", "percussion", "sound effects", "drums"),
)
# The ticks of a written file in one tick of the vocabulary, which gives the usual 480 to a quarter note.
_OUTPUT_TICK_SCALE = 20


@dataclass(frozen=True)
class MidiTrack:
    """The notes that one track of a MIDI file plays on one channel."""

    name: str
    instruments: list[int]
    """Those of its notes, in order of first use."""
    notes: NoteArray

    @property
    def families(self) -> list[str]:
        """The General MIDI family of each instrument, such as `piano`, or else `drums`."""
        return [_INSTRUMENT_FAMILIES[instrument // 8] for instrument in self.instruments]


@dataclass(frozen=True)
class Score:
    """What the music kind uses of a MIDI file."""

    tracks: list[MidiTrack]
    """The tracks that have notes."""
    metres: list[Metre]
    """The time signatures. The first is at time 0, and is 4/4 if the file has none there."""
    tempo: float
    """The tempo at the first note, in quarter notes a minute."""
    tempo_changes: list[tuple[float, float]]
    """The later tempos, as `Example` has them."""
    key: str | None
    """The name of the first key signature, such as `G major`. None if there is none, or no such key."""


def require_symusic() -> None:
    """Raise `JobError` unless the optional dependency `symusic` is installed."""
    if find_spec("symusic") is None:
        raise JobError(
            "The music kind needs symusic. Install Headrace with its extra: pip install '.[music]'"
        )


def read_midi(data: bytes, notes: Notes) -> Score:
    """Parse a MIDI file, or raise `Invalid`. What is left out or assumed is counted in the report's `notes`.

    Overlapping notes of one pitch are paired first in, first out.
    """
    import symusic

    if not data.startswith(b"MThd"):
        raise Invalid("not MIDI", "it does not begin with MThd")
    if data[12:13] >= b"\x80":
        raise Invalid(
            "timed in frames", "its times are SMPTE frames, so it has no beats. Export it with ticks per beat"
        )
    events = scan_tracks(data)
    if int.from_bytes(data[8:10]) == 2 and sum(bool(track.note_runs) for track in events) > 1:
        raise Invalid(
            "several sequences",
            "it has format 2, whose tracks are separate pieces with their own tempos. Save each as a file",
        )
    repair = repair_note_pairs(data, events)
    try:
        score = symusic.Score.from_midi(repair.data)
        parts = [
            (number, part)
            for number, track in enumerate(events[: int.from_bytes(data[10:12])])
            if track.note_runs
            for part in symusic.Score.from_midi(isolate_track(repair.data, track)).tracks
        ]
    except (RuntimeError, ValueError, IndexError) as error:
        raise Invalid(
            "not MIDI", str(error).removeprefix("MiniMidi: ").removesuffix(": iostream error")
        ) from None
    ticks_per_quarter = score.tpq
    if ticks_per_quarter <= 0:
        raise Invalid("not MIDI", "its header gives 0 ticks to a beat")

    channels = Channels(data, events)
    all_tracks = [_convert_track(part, number, channels, ticks_per_quarter) for number, part in parts]
    tracks = [track for track in all_tracks if len(track.notes)]
    tempos, signatures = score.tempos, score.time_signatures
    num_zero_length = sum(len(part.notes) for _, part in parts) - sum(len(track.notes) for track in tracks)
    notes["notes of zero length, left out"] += repair.num_reversed + num_zero_length
    notes["notes that never end, left out"] += repair.num_unterminated
    notes["files without a time signature at the start, taken as 4/4"] += (
        not signatures or signatures[0].time > 0
    )

    metres_by_time: dict[float, Metre] = {0.0: (0.0, 4, 4)}  # of several at one time, the last one holds
    for signature in signatures:
        time = signature.time / ticks_per_quarter
        metres_by_time[time] = (time, signature.numerator, signature.denominator)

    first_note_tick = min((track.notes["time"].min() for track in tracks), default=0) * ticks_per_quarter
    opening_tempos = [tempo for tempo in tempos if tempo.time <= first_note_tick + 0.5] or tempos[:1]
    bpm = 6e7 / max(opening_tempos[-1].mspq, 1) if opening_tempos else 120.0  # mspq: microseconds a quarter
    tempo_changes: list[tuple[float, float]] = []
    for tempo in tempos[len(opening_tempos) :]:
        factor = 6e7 / max(tempo.mspq, 1) / bpm
        if factor != (tempo_changes[-1][1] if tempo_changes else 1):
            tempo_changes.append((tempo.time / ticks_per_quarter, factor))

    key = None
    if key_signatures := score.key_signatures:
        key = key_signature_name(key_signatures[0].key, key_signatures[0].tonality)
        notes["files with an impossible key signature, which is not used"] += key is None
    return Score(tracks, list(metres_by_time.values()), bpm, tempo_changes, key)


def _convert_track(track: Any, number: int, channels: Channels, ticks_per_quarter: int) -> MidiTrack:
    """Convert a `symusic.Track` from `isolate_track`, leaving out its notes of zero length."""
    columns = track.notes.numpy()
    notes = np.zeros(len(track.notes), NOTE_DTYPE)
    notes["time"] = columns["time"] / ticks_per_quarter
    notes["duration"] = columns["duration"] / ticks_per_quarter
    notes["pitch"] = columns["pitch"]
    notes["velocity"] = columns["velocity"]
    notes["instrument"] = (
        DRUMS if track.is_drum else channels.find_programs(number, track.program, columns["time"])
    )
    try:
        name = track.name.strip()
    except UnicodeDecodeError:
        name = ""
    notes = notes[notes["duration"] > 0]
    return MidiTrack(name, list(dict.fromkeys(notes["instrument"].tolist())), notes)


def write_midi(
    notes: Sequence[DecodedNote],
    metres: Sequence[tuple[int, int, int]],
    tempo: float,
    tempo_changes: Sequence[tuple[int, float]] = (),
) -> bytes:
    """Return a MIDI file with a track for each instrument of the example, and then of the accompaniment.

    All times are in the vocabulary's ticks, as `EventDecoder` gives them.
    """
    import symusic

    scale = _OUTPUT_TICK_SCALE
    score = symusic.Score(scale * TICKS_PER_QUARTER)
    for tick, bpm in [(0, tempo), *tempo_changes]:
        score.tempos.append(symusic.Tempo(tick * scale, bpm))
    for tick, numerator, denominator in metres:
        score.time_signatures.append(symusic.TimeSignature(tick * scale, numerator, denominator))
    for is_accompaniment, instrument in sorted({(note.accompanies, note.instrument) for note in notes}):
        name = "accompaniment" if is_accompaniment else "example"
        track = symusic.Track(name, instrument % DRUMS, instrument == DRUMS)
        for note in notes:
            if (note.accompanies, note.instrument) == (is_accompaniment, instrument):
                track.notes.append(
                    symusic.Note(note.time * scale, note.duration * scale, note.pitch, note.velocity)
                )
        score.tracks.append(track)
    return bytes(score.dumps_midi())
