"""Reads and writes MIDI files, with `symusic`."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from headrace import plugin
from headrace.errors import JobError
from headrace.plugin import Invalid
from headrace.plugins.music import pairing, vocabulary
from headrace.plugins.music.keys import signature_name
from headrace.plugins.music.reading import Note
from headrace.plugins.music.records import DRUMS, NOTE, Metre, Notes

_FAMILIES = (
    *("piano", "tuned percussion", "organ", "guitar", "bass", "strings", "ensemble", "brass", "reed", "pipe"),
    *("synth lead", "synth pad", "synth effects", "folk instrument", "percussion", "sound effects", "drums"),
)
_WRITTEN_TICKS = 20 * vocabulary.TICKS


@dataclass(frozen=True)
class Voice:
    """A track's notes on one instrument."""

    name: str
    instrument: int
    notes: Notes

    @property
    def family(self) -> str:
        return _FAMILIES[self.instrument // 8]


@dataclass(frozen=True)
class Score:
    voices: list[Voice]
    """Those that have notes."""
    metres: list[Metre]
    tempo: float
    key: str | None


def require_symusic() -> None:
    if find_spec("symusic") is None:
        raise JobError(
            "The music kind needs symusic. Install Headrace with its extra: pip install '.[music]'"
        )


def read_midi(data: bytes, notes: plugin.Notes) -> Score:
    """Of overlapping notes of one pitch, the first to start is the first to end."""
    import symusic

    if not data.startswith(b"MThd"):
        raise Invalid("not MIDI", "it does not begin with MThd")
    data, reversed_notes, unended = pairing.repair(data)
    try:
        score = symusic.Score.from_midi(data)
    except (RuntimeError, ValueError, IndexError) as error:
        raise Invalid(
            "not MIDI", str(error).removeprefix("MiniMidi: ").removesuffix(": iostream error")
        ) from None
    if score.tpq <= 0:
        raise Invalid("not MIDI", "its header gives 0 ticks to a beat")

    every = [_voice(track, score.tpq) for track in score.tracks]
    voices = [Voice(each.name, each.instrument, each.notes[each.notes["duration"] > 0]) for each in every]
    tempos, signatures = score.tempos, score.time_signatures
    notes["notes of zero length, left out"] += (
        reversed_notes + score.note_num() - sum(len(each.notes) for each in voices)
    )
    notes["notes that never end, left out"] += unended
    notes["files whose later tempos are not encoded"] += len({each.mspq for each in tempos}) > 1
    notes["files without a time signature at the start, taken as 4/4"] += (
        not signatures or signatures[0].time > 0
    )
    metres = [
        (0.0, 4, 4),
        *((each.time / score.tpq, each.numerator, each.denominator) for each in signatures),
    ]
    start = min((each.notes["time"].min() for each in voices if len(each.notes)), default=0) * score.tpq
    opening = [each for each in tempos if each.time <= start + 0.5] or tempos[:1]
    keys = [signature_name(each.key, bool(each.tonality)) for each in score.key_signatures[:1]]
    return Score(
        [each for each in voices if len(each.notes)],
        list({time: (time, *metre) for time, *metre in metres}.values()),  # type: ignore[arg-type]
        6e7 / max(opening[-1].mspq, 1) if opening else 120.0,
        next(iter(keys), None),
    )


def _voice(track: Any, ticks: int) -> Voice:
    columns, instrument = track.notes.numpy(), DRUMS if track.is_drum else track.program
    notes = np.zeros(len(track.notes), NOTE)
    notes["time"], notes["duration"] = columns["time"] / ticks, columns["duration"] / ticks
    notes["pitch"], notes["velocity"], notes["instrument"] = columns["pitch"], columns["velocity"], instrument
    try:
        return Voice(track.name.strip(), instrument, notes)
    except UnicodeDecodeError:
        return Voice("", instrument, notes)


def write_midi(notes: Sequence[Note], metres: Sequence[tuple[int, int, int]], tempo: float) -> bytes:
    """A track for each instrument of the example, and then for each of the accompaniment."""
    import symusic

    score, scale = symusic.Score(_WRITTEN_TICKS), _WRITTEN_TICKS // vocabulary.TICKS
    score.tempos.append(symusic.Tempo(0, tempo))
    for tick, numerator, denominator in metres:
        score.time_signatures.append(symusic.TimeSignature(tick * scale, numerator, denominator))
    for accompanies, instrument in sorted({(note.accompanies, note.instrument) for note in notes}):
        track = symusic.Track(
            "accompaniment" if accompanies else "example", instrument % DRUMS, instrument == DRUMS
        )
        for note in (
            note for note in notes if (note.accompanies, note.instrument) == (accompanies, instrument)
        ):
            track.notes.append(
                symusic.Note(note.time * scale, note.duration * scale, note.pitch, note.velocity)
            )
        score.tracks.append(track)
    return bytes(score.dumps_midi())
