"""The augmenters of music. They draw only `rng.random()`, which is the same in every version of Python."""

import re
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Annotated, Literal, TypeVar

import numpy as np
from msgspec.structs import replace
from pydantic import Field, NonNegativeInt, PositiveInt

from headrace.plugin import Augmenter, Drop, Settings
from headrace.plugins.music import encoding, keys, vocabulary
from headrace.plugins.music.records import DRUMS, Example, Notes, Track, merged, notes_of

T = TypeVar("T")

Chance = Annotated[float, Field(ge=0, le=1)]

_BPM = re.compile(r"\d+(\.\d+)?(?= ?bpm\b)", re.IGNORECASE)


def _pick(options: Sequence[T], rng: Random) -> T:
    return options[int(rng.random() * len(options))]


def _some(options: Sequence[T], count: int | None, rng: Random) -> list[T]:
    """In their own order."""
    chosen = sorted(range(len(options)), key=lambda _: rng.random())[:count]
    return [options[place] for place in sorted(chosen)]


def _with_notes(record: Example, change: Callable[[Notes], Notes]) -> Example:
    example, *others = (
        Track(change(notes_of(track.notes)).tobytes(), track.tags)
        for track in (record.example, *record.accompaniments)
    )
    return replace(record, example=example, accompaniments=others)


class Trivial(Augmenter[Example]):
    """For music: joins the descriptions and merges the accompaniments. It is also done after any others."""

    record_type = Example
    random = False

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        yield joined(record)


def joined(record: Example) -> Example:
    return replace(
        record, descriptions=[" ".join(record.descriptions)], accompaniments=[merged(record.accompaniments)]
    )


class TransposeSettings(Settings):
    semitones: Annotated[list[Annotated[int, Field(ge=-127, le=127)]], Field(min_length=1)] = Field(
        default_factory=lambda: list(range(-5, 7))
    )
    """One of these is drawn."""


class Transpose(Augmenter[Example]):
    """For music: moves all notes but drums, and the keys that the descriptions name."""

    Settings = TransposeSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        shift = _pick(self.settings.semitones, rng)

        def moved(notes: Notes) -> Notes:
            notes["pitch"][notes["instrument"] != DRUMS] += shift
            if ((notes["pitch"] < 0) | (notes["pitch"] > 127)).any():
                raise Drop("transposed out of range", f"{record.id}, by {shift:+} semitones")
            return notes

        descriptions = [keys.transposed(text, shift) for text in record.descriptions]
        yield replace(_with_notes(record, moved), descriptions=descriptions)


class StretchTimeSettings(Settings):
    factors: Annotated[list[Annotated[float, Field(ge=0.01, le=100)]], Field(min_length=1)] = Field(
        default_factory=lambda: [0.8, 0.9, 1, 1.1, 1.25]
    )
    """One of these is drawn."""
    by: Literal["tempo", "notes"] = "tempo"
    """`tempo`, or `notes`, which changes the notes' values and not the bars."""


class StretchTime(Augmenter[Example]):
    """For music: makes a piece longer or shorter, by its tempo or by its notes' values."""

    Settings = StretchTimeSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        factor = _pick(self.settings.factors, rng)

        def stretched(notes: Notes) -> Notes:
            notes["time"] *= factor
            notes["duration"] *= factor
            return notes

        if self.settings.by == "notes":
            metres = [
                (time * factor, numerator, denominator) for time, numerator, denominator in record.metres
            ]
            yield replace(_with_notes(record, stretched), metres=metres)
        else:
            texts = [
                _BPM.sub(lambda found: f"{float(found[0]) / factor:.0f}", text)
                for text in record.descriptions
            ]
            yield replace(record, tempo=record.tempo / factor, descriptions=texts)


class VaryVelocitySettings(Settings):
    shift: Annotated[int, Field(ge=0, le=126)] = 12
    """The most that is added to all notes, or taken from them."""
    jitter: Annotated[int, Field(ge=0, le=126)] = 0
    """The same for each note alone."""


class VaryVelocity(Augmenter[Example]):
    """For music: shifts all velocities by one amount, and each by a small one of its own."""

    Settings = VaryVelocitySettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        shift, jitter = _pick(range(-self.settings.shift, self.settings.shift + 1), rng), self.settings.jitter
        bits = np.random.PCG64(int(rng.random() * 2**53))  # its raw stream is the same in every NumPy

        def varied(notes: Notes) -> Notes:
            own = (bits.random_raw(len(notes)) % (2 * jitter + 1)).astype(np.int16) - jitter
            notes["velocity"] = np.clip(notes["velocity"] + shift + own, 1, 127)
            return notes

        yield _with_notes(record, varied)


class ChooseAccompanimentsSettings(Settings):
    tags: list[str] | None = None
    """Keeps only those with one of these."""
    without: list[str] = Field(default_factory=list)
    """Keeps only those with none of these tags."""
    count: NonNegativeInt | None = None
    """The most to keep."""
    drop: Chance = 0
    """The chance that each is dropped."""
    required: bool = False
    """Refuses an example that is left with none."""


class ChooseAccompaniments(Augmenter[Example]):
    """For music: keeps some of the accompaniments, by their tags and by chance."""

    Settings = ChooseAccompanimentsSettings
    record_type = Example

    @classmethod
    def draws(cls, settings: ChooseAccompanimentsSettings) -> bool:
        return bool(settings.count or settings.drop)

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        def has(track: Track, tags: list[str]) -> bool:
            return not {tag.lower() for tag in tags}.isdisjoint(map(str.lower, track.tags))

        tags, without = self.settings.tags, self.settings.without
        fitting = [t for t in record.accompaniments if (tags is None or has(t, tags)) and not has(t, without)]
        if self.settings.required and not fitting:
            raise Drop("no accompaniment with these tags", record.id)
        chosen = _some(fitting, self.settings.count, rng)
        yield replace(record, accompaniments=[each for each in chosen if rng.random() >= self.settings.drop])


class ChooseDescriptionsSettings(Settings):
    count: NonNegativeInt | None = None
    """The most to keep. Default: 1, or all if `drop` is set."""
    drop: Chance = 0
    """The chance that each is dropped."""


class ChooseDescriptions(Augmenter[Example]):
    """For music: keeps some of the descriptions, by chance."""

    Settings = ChooseDescriptionsSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        count = 1 if self.settings.count is None and not self.settings.drop else self.settings.count
        chosen = _some(record.descriptions, count, rng)
        yield replace(record, descriptions=[each for each in chosen if rng.random() >= self.settings.drop])


class CropBarsSettings(Settings):
    bars: PositiveInt = 16
    """The window's length."""


class CropBars(Augmenter[Example]):
    """For music: keeps the notes that start in a window of bars, which holds the anchor."""

    Settings = CropBarsSettings
    record_type = Example

    def augment(self, record: Example, rng: Random) -> Iterator[Example]:
        every, size = notes_of(merged([record.example, *record.accompaniments]).notes), self.settings.bars
        ticks = encoding.to_ticks(every["time"])
        starts, _, lengths = encoding.bars(record.metres, int(ticks.max()))
        anchor = int(np.searchsorted(starts, ticks[every["anchor"]][0], side="right")) - 1
        first = _pick(range(max(anchor - size + 1, 0), max(min(anchor, len(starts) - size), 0) + 1), rng)
        begin, end = int(starts[first]), int(starts[first] + lengths[first : first + size].sum())

        def cropped(notes: Notes) -> Notes:
            own = encoding.to_ticks(notes["time"])
            notes = notes.compress((own >= begin) & (own < end))
            notes["time"] = np.maximum(notes["time"] - begin / vocabulary.TICKS, 0)
            return notes

        moved = {max(int(encoding.to_ticks(time)) - begin, 0): (n, d) for time, n, d in record.metres}
        metres = [(tick / vocabulary.TICKS, *metre) for tick, metre in moved.items() if tick < end - begin]
        yield replace(_with_notes(record, cropped), metres=metres)
