"""Turns a MIDI file into an `Example`: selects the tracks to learn, and writes its descriptions."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from headrace.plugin import Drop, Notes
from headrace.plugins.music.midi import MidiTrack, Score, read_midi
from headrace.plugins.music.records import Example, Track, ensure_anchor
from headrace.store.hashing import digest

PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]+)\}")
BUILTIN_PLACEHOLDERS = ("file", "instruments", "key", "metre", "tempo")
"""The placeholders of a description template whose values come from the file, and need no sidecar."""

_DEFAULT_TEMPLATES = (
    "{file}.",
    "Played on {instruments}.",
    "In {key}.",
    "In {metre} time.",
    "At {tempo} bpm.",
)

TrackSelector = int | str | dict[str, int]
"""An entry of `example_tracks`: an index among the tracks that have notes, a name, or `{"program": N}`."""


class MidiFile(Struct, array_like=True):
    """A MIDI file as the source stores it, with all else that is needed to turn it into an example."""

    name: str
    """The file's name, without its folder and suffix."""
    data: bytes
    example_tracks: list[TrackSelector]
    description_templates: list[str]
    sidecar_row: dict[str, str] | None


def parse_midi_file(file: MidiFile, notes: Notes) -> Example:
    """Merge the selected tracks into the notes to learn, and make each other track an accompaniment.

    Raise `Drop` if the file has no notes, or if none of its tracks is selected.
    """
    score = read_midi(file.data, notes)
    if not score.tracks:
        raise Drop("no notes")
    example_tracks, other_tracks = _split_tracks(score.tracks, file.example_tracks, notes)
    example_notes = ensure_anchor(np.concatenate([track.notes for track in example_tracks]))

    sidecar_row = file.sidecar_row or {}
    values = _compute_builtin_values(file.name, score, example_tracks) | sidecar_row
    descriptions = _fill_templates(file.description_templates, values)
    if file.description_templates and not descriptions:
        notes["files that `description` has no values for, described from themselves"] += 1
    # By default a piece is identified by its intervals, so that copies in another key or tempo share a split.
    piece = sidecar_row.get("piece") or digest(np.diff(example_notes["pitch"]).tobytes() + bytes(1))
    return Example(
        id=file.name,
        piece=piece,
        descriptions=descriptions or _fill_templates(_DEFAULT_TEMPLATES, values),
        example=Track(example_notes.tobytes(), _collect_tags(example_tracks)),
        accompaniments=[Track(track.notes.tobytes(), _collect_tags([track])) for track in other_tracks],
        metres=score.metres,
        tempo=score.tempo,
        tempo_changes=score.tempo_changes,
    )


def _split_tracks(
    tracks: Sequence[MidiTrack], selectors: Sequence[TrackSelector], notes: Notes
) -> tuple[list[MidiTrack], list[MidiTrack]]:
    """Return the tracks that match a selector, and the others. Count each selector that matches none."""
    selected: list[MidiTrack] = []
    others: list[MidiTrack] = []
    for index, track in enumerate(tracks):
        if any(_matches(selector, index, track) for selector in selectors):
            selected.append(track)
        else:
            others.append(track)
    if not selected:
        available = ", ".join(f"{track.name!r} (program {track.instruments[0]})" for track in tracks)
        raise Drop("no track matches `example_tracks`", f"it has {available}")
    for selector in selectors:
        if not any(_matches(selector, index, track) for index, track in enumerate(tracks)):
            notes[f"files without the track {selector!r} of `example_tracks`"] += 1
    return selected, others


def _matches(selector: TrackSelector, index: int, track: MidiTrack) -> bool:
    if isinstance(selector, str):
        return selector.lower() == track.name.lower()
    if isinstance(selector, int):
        return selector == index
    return selector["program"] in track.instruments


def _collect_tags(tracks: Sequence[MidiTrack]) -> list[str]:
    """Return the distinct names and instrument families of `tracks`."""
    return list(dict.fromkeys(tag for track in tracks for tag in (track.name, *track.families) if tag))


def _compute_builtin_values(name: str, score: Score, example_tracks: Sequence[MidiTrack]) -> dict[str, str]:
    """Return the value of each of `BUILTIN_PLACEHOLDERS`. That of `key` is empty without a key signature."""
    _, numerator, denominator = score.metres[0]
    return {
        "file": name,
        "instruments": ", ".join(
            dict.fromkeys(family for track in example_tracks for family in track.families)
        ),
        "key": score.key or "",
        "metre": f"{numerator}/{denominator}",
        "tempo": f"{score.tempo:.0f}",
    }


def _fill_templates(templates: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Fill in each template, and skip those with a placeholder whose value is missing or empty."""
    return [
        PLACEHOLDER_PATTERN.sub(lambda match: values[match[1]], template)
        for template in templates
        if all(values.get(name) for name in PLACEHOLDER_PATTERN.findall(template))
    ]
