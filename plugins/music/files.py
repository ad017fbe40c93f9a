"""Makes an example of a MIDI file: chooses its tracks, and describes it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from headrace import plugin
from headrace.plugin import Drop
from headrace.plugins.music.midi import Score, Voice, read_midi
from headrace.plugins.music.records import Example, Track, anchored
from headrace.store.hashing import digest

PLACE = re.compile(r"\{([^{}]+)\}")
FACTS = ("file", "instruments", "key", "metre", "tempo")

_OWN_DESCRIPTIONS = (
    "{file}.",
    "Played on {instruments}.",
    "In {key}.",
    "In {metre} time.",
    "At {tempo} bpm.",
)

Selector = int | str | dict[str, int]


class MidiFile(Struct, array_like=True):
    name: str
    data: bytes
    tracks: list[Selector]
    formats: list[str]
    row: dict[str, str] | None
    """Its row in the sidecar."""


def example_of(file: MidiFile, notes: plugin.Notes) -> Example:
    score = read_midi(file.data, notes)
    if not score.voices:
        raise Drop("no notes")
    chosen = [any(_selects(each, n, voice) for each in file.tracks) for n, voice in enumerate(score.voices)]
    if not any(chosen):
        known = ", ".join(f"{voice.name!r} (program {voice.instrument})" for voice in score.voices)
        raise Drop("no track matches `example_tracks`", f"it has {known}")
    for each in file.tracks:
        if not any(_selects(each, n, voice) for n, voice in enumerate(score.voices)):
            notes[f"files without the track {each!r} of `example_tracks`"] += 1
    own, others = (
        [v for v, on in zip(score.voices, chosen, strict=True) if on is side] for side in (True, False)
    )
    learned = anchored(np.concatenate([voice.notes for voice in own]))

    values = _facts(file.name, score, own) | (file.row or {})
    descriptions = _filled(file.formats, values)
    if file.formats and not descriptions:
        notes["files that `description` has no values for, described from themselves"] += 1
    # Its intervals name a piece, so that copies in another key or tempo share its split.
    piece = (file.row or {}).get("piece") or digest(np.diff(learned["pitch"]).tobytes() + bytes(1))
    return Example(
        file.name,
        piece,
        descriptions or _filled(_OWN_DESCRIPTIONS, values),
        Track(learned.tobytes(), _tags(own)),
        [Track(voice.notes.tobytes(), _tags([voice])) for voice in others],
        score.metres,
        score.tempo,
    )


def _selects(selector: Selector, number: int, voice: Voice) -> bool:
    if isinstance(selector, str):
        return selector.lower() == voice.name.lower()
    return selector == number if isinstance(selector, int) else selector["program"] == voice.instrument


def _tags(voices: Sequence[Voice]) -> list[str]:
    return list(dict.fromkeys(tag for voice in voices for tag in (voice.name, voice.family) if tag))


def _facts(name: str, score: Score, own: Sequence[Voice]) -> dict[str, str]:
    instruments = ", ".join(dict.fromkeys(voice.family for voice in own))
    metre = "{1}/{2}".format(*score.metres[0])
    return dict(zip(FACTS, (name, instruments, score.key or "", metre, f"{score.tempo:.0f}"), strict=True))


def _filled(formats: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """A format is left out where one of its values is missing."""
    known = (each for each in formats if all(map(values.get, PLACE.findall(each))))
    return [PLACE.sub(lambda found: values[found[1]], each) for each in known]
