"""The built-in augmenters of the music kind.

They call no method of `rng` but `random()`, the only one whose results are the same in every Python version.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Annotated, Literal, TypeVar

import numpy as np
from msgspec.structs import replace
from pydantic import Field, NonNegativeInt, PositiveInt

from headrace.plugin import Augmenter, Drop, Settings
from headrace.plugins.music.encoding import compute_bars, to_ticks
from headrace.plugins.music.key_names import transpose_key_names
from headrace.plugins.music.records import DRUMS, Example, NoteArray, Track, merge_tracks, unpack_notes
from headrace.plugins.music.vocabulary import TICKS_PER_QUARTER

T = TypeVar("T")

Probability = Annotated[float, Field(ge=0, le=1)]

_BPM_PATTERN = re.compile(r"\d+(\.\d+)?(?= ?bpm\b)", re.IGNORECASE)


def _choose_one(items: Sequence[T], rng: Random) -> T:
    return items[int(rng.random() * len(items))]


def _choose_subset(
    items: Sequence[T], max_count: int | None, drop_probability: float, rng: Random
) -> list[T]:
    """Sample up to `max_count` items without replacement, and then drop each at random. The order is kept."""
    indices = sorted(range(len(items)), key=lambda _: rng.random())[:max_count]
    return [items[index] for index in sorted(indices) if rng.random() >= drop_probability]


def _map_notes(record: Example, transform: Callable[[NoteArray], NoteArray]) -> Example:
    """Return a copy of `record` with `transform` applied to each track. It may change its argument."""
    example, *accompaniments = (
        Track(transform(unpack_notes(track.notes)).tobytes(), track.tags)
        for track in (record.example, *record.accompaniments)
    )
    return replace(record, example=example, accompaniments=accompaniments)


def merge_context(record: Example) -> Example:
    """Return a copy of `record` with exactly one description and one accompaniment. Either may be empty."""
    return replace(
        record,
        descriptions=[" ".join(record.descriptions)],
        accompaniments=[merge_tracks(record.accompaniments)],
    )


class Trivial(Augmenter[Example]):
    """For music: joins the descriptions and merges the accompaniments, which always happens last anyway."""

    record_type = Example
    random = False

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        yield merge_context(record)


class TransposeSettings(Settings):
    """The keys of the `transpose` augmenter."""

    semitones: Annotated[list[Annotated[int, Field(ge=-127, le=127)]], Field(min_length=1)] = Field(
        default_factory=lambda: list(range(-5, 7))
    )
    """The intervals to transpose by, in semitones. Each variant draws one of them."""


class Transpose(Augmenter[Example]):
    """For music: transposes all notes except drums, and the keys that the descriptions name."""

    Settings = TransposeSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        semitones = _choose_one(self.settings.semitones, rng)

        def transpose(notes: NoteArray) -> NoteArray:
            notes["pitch"][notes["instrument"] != DRUMS] += semitones
            if ((notes["pitch"] < 0) | (notes["pitch"] > 127)).any():
                raise Drop("transposed out of range", f"{record.id}, by {semitones:+} semitones")
            return notes

        descriptions = [transpose_key_names(text, semitones) for text in record.descriptions]
        yield replace(_map_notes(record, transpose), descriptions=descriptions)


class StretchTimeSettings(Settings):
    """The keys of the `stretch_time` augmenter."""

    factors: Annotated[list[Annotated[float, Field(ge=0.01, le=100)]], Field(min_length=1)] = Field(
        default_factory=lambda: [0.8, 0.9, 1, 1.1, 1.25]
    )
    """The factors to multiply the playing time by. Each variant draws one of them."""
    by: Literal["tempo", "notes"] = "tempo"
    """`tempo` changes the tempo, and phrases such as `120 bpm` in the descriptions. `notes` changes the times
    and durations of the notes, and keeps the tempo and the length of a bar."""


class StretchTime(Augmenter[Example]):
    """For music: makes a piece longer or shorter, by changing its tempo or its note values."""

    Settings = StretchTimeSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        factor = _choose_one(self.settings.factors, rng)

        def stretch(notes: NoteArray) -> NoteArray:
            notes["time"] *= factor
            notes["duration"] *= factor
            return notes

        if self.settings.by == "notes":
            metres = [
                (time * factor, numerator, denominator) for time, numerator, denominator in record.metres
            ]
            tempo_changes = [(time * factor, change) for time, change in record.tempo_changes]
            yield replace(_map_notes(record, stretch), metres=metres, tempo_changes=tempo_changes)
        else:
            descriptions = [
                _BPM_PATTERN.sub(lambda match: f"{float(match[0]) / factor:.0f}", text)
                for text in record.descriptions
            ]
            yield replace(record, tempo=record.tempo / factor, descriptions=descriptions)


class VaryVelocitySettings(Settings):
    """The keys of the `vary_velocity` augmenter."""

    shift: Annotated[int, Field(ge=0, le=126)] = 12
    """The largest amount, up or down, by which the velocities of all notes are shifted together."""
    jitter: Annotated[int, Field(ge=0, le=126)] = 0
    """The largest further amount, up or down, by which each note's velocity is changed on its own."""


class VaryVelocity(Augmenter[Example]):
    """For music: shifts all velocities by one random amount, and adds random jitter to each."""

    Settings = VaryVelocitySettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        max_shift, max_jitter = self.settings.shift, self.settings.jitter
        shift = _choose_one(range(-max_shift, max_shift + 1), rng)
        # Its raw stream is the same in every NumPy.
        bit_generator = np.random.PCG64(int(rng.random() * 2**53))

        def vary(notes: NoteArray) -> NoteArray:
            draws = bit_generator.random_raw(len(notes)) % (2 * max_jitter + 1)
            jitter = draws.astype(np.int16) - max_jitter
            notes["velocity"] = np.clip(notes["velocity"] + shift + jitter, 1, 127)
            return notes

        yield _map_notes(record, vary)


class ChooseAccompanimentsSettings(Settings):
    """The keys of the `choose_accompaniments` augmenter."""

    tags: list[str] | None = None
    """Keeps only the accompaniments that have one of these tags. Case is ignored."""
    without: list[str] = Field(default_factory=list)
    """Keeps only the accompaniments that have none of these tags. Case is ignored."""
    count: NonNegativeInt | None = None
    """The most accompaniments to keep, chosen at random."""
    drop: Probability = 0
    """The probability with which each remaining accompaniment is dropped."""
    required: bool = False
    """Drops an example if none of its accompaniments passes `tags` and `without`."""


class ChooseAccompaniments(Augmenter[Example]):
    """For music: keeps a subset of the accompaniments, chosen by their tags and at random."""

    Settings = ChooseAccompanimentsSettings
    record_type = Example

    @classmethod
    def draws(cls, settings: ChooseAccompanimentsSettings) -> bool:
        return bool(settings.count or settings.drop)

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        settings = self.settings
        candidates = [
            track
            for track in record.accompaniments
            if (settings.tags is None or _has_any_tag(track, settings.tags))
            and not _has_any_tag(track, settings.without)
        ]
        if settings.required and not candidates:
            raise Drop("no accompaniment with these tags", record.id)
        yield replace(record, accompaniments=_choose_subset(candidates, settings.count, settings.drop, rng))


def _has_any_tag(track: Track, tags: list[str]) -> bool:
    return not {tag.lower() for tag in tags}.isdisjoint(map(str.lower, track.tags))


class ChooseDescriptionsSettings(Settings):
    """The keys of the `choose_descriptions` augmenter."""

    count: NonNegativeInt | None = None
    """The most descriptions to keep, chosen at random. Default: 1, or all if `drop` is set."""
    drop: Probability = 0
    """The probability with which each remaining description is dropped."""


class ChooseDescriptions(Augmenter[Example]):
    """For music: keeps a random subset of the descriptions."""

    Settings = ChooseDescriptionsSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        count = 1 if self.settings.count is None and not self.settings.drop else self.settings.count
        yield replace(
            record, descriptions=_choose_subset(record.descriptions, count, self.settings.drop, rng)
        )


class CropBarsSettings(Settings):
    """The keys of the `crop_bars` augmenter."""

    bars: PositiveInt = 16
    """The number of bars to keep."""


class CropBars(Augmenter[Example]):
    """For music: keeps the notes that start in a random window of bars that contains the anchor."""

    Settings = CropBarsSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        window_bars = self.settings.bars
        all_notes = unpack_notes(merge_tracks([record.example, *record.accompaniments]).notes)
        all_ticks = to_ticks(all_notes["time"])
        bars = compute_bars(record.metres, int(all_ticks.max()))
        anchor_bar = int(np.searchsorted(bars.starts, all_ticks[all_notes["anchor"]][0], side="right")) - 1
        # The window lies within the piece, unless the piece is shorter than it.
        min_first_bar = max(anchor_bar - window_bars + 1, 0)
        max_first_bar = max(min(anchor_bar, len(bars.starts) - window_bars), 0)
        first_bar = _choose_one(range(min_first_bar, max_first_bar + 1), rng)
        start = int(bars.starts[first_bar])
        end = start + int(bars.lengths[first_bar : first_bar + window_bars].sum())

        def crop(notes: NoteArray) -> NoteArray:
            ticks = to_ticks(notes["time"])
            notes = notes.compress((ticks >= start) & (ticks < end))
            notes["time"] = np.maximum(notes["time"] - start / TICKS_PER_QUARTER, 0)
            return notes

        # All metres up to the window's start land on tick 0, where the last of them wins.
        metre_at = {
            max(int(to_ticks(time)) - start, 0): (numerator, denominator)
            for time, numerator, denominator in record.metres
        }
        metres = [
            (tick / TICKS_PER_QUARTER, *metre) for tick, metre in metre_at.items() if tick < end - start
        ]
        factor_at = {max(int(to_ticks(time)) - start, 0): factor for time, factor in record.tempo_changes}
        opening = factor_at.pop(0, 1.0)
        tempo_changes = [(tick / TICKS_PER_QUARTER, factor / opening) for tick, factor in factor_at.items()]
        yield replace(
            _map_notes(record, crop), metres=metres, tempo=record.tempo * opening, tempo_changes=tempo_changes
        )
