"""Reads event tokens one at a time: to decode them, and to know what generation may choose next."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.plugins.music import vocabulary as v
from headrace.plugins.music.vocabulary import FIRST, Event

_MEANINGS = list(zip(map(Event, v.EVENT_OF.tolist()), v.VALUE_OF.tolist(), strict=True))


class Note(NamedTuple):
    """Quantised, with times in ticks."""

    time: int
    duration: int
    pitch: int
    velocity: int
    instrument: int
    accompanies: bool


class Reader:
    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.notes: list[Note] = []
        self.metres: list[tuple[int, int, int]] = []
        """(tick, numerator, denominator), wherever the bars do not go on as before."""
        self.tempo, self.bars, self.bar_start, self.last = 120, 0, 0, Event.PAD
        self.anchor_bar: int | None = None
        self._metre: tuple[int, int] = (4, 4)
        self._length, self._held, self._accompanies = 0, 0, False
        self._position = self._instrument = self._pitch = self._velocity = -1
        for token in tokens:
            self.read(token)

    def read(self, token: int) -> None:
        self.last, value = _MEANINGS[token]
        match self.last:
            case Event.DURATION:
                time, velocity = (
                    self.bar_start + self._position,
                    self._velocity * v.VELOCITY_STEP + v.VELOCITY_STEP // 2,
                )
                self.notes.append(
                    Note(
                        time,
                        self._held + value + 1,
                        self._pitch,
                        velocity,
                        self._instrument,
                        self._accompanies,
                    )
                )
            case Event.PITCH:
                self._pitch, self._held = value, 0
            case Event.POSITION:
                self._position = value
            case Event.VELOCITY:
                self._velocity = value
            case Event.INSTRUMENT:
                self._instrument = value
            case Event.HOLD:
                self._held += v.HOLD_TICKS
            case Event.BAR:
                self.bars, self.bar_start, self._position = self.bars + 1, self.bar_start + self._length, -1
                if 0 < self._length < v.bar_ticks(*self._metre):
                    self.metres.append((self.bar_start, *self._metre))
                self._length = v.bar_ticks(*self._metre)
            case Event.METRE:
                numerator, denominator = self._metre = v.METRES[value]
                self._length = v.bar_ticks(numerator, denominator)
                self.metres = [each for each in self.metres if each[0] < self.bar_start]
                self.metres.append((self.bar_start, numerator, denominator))
            case Event.SHORT_BAR:
                self._length = value
            case Event.ACCOMPANIMENT | Event.EXAMPLE:
                self._accompanies, self._position = self.last == Event.ACCOMPANIMENT, -1
            case Event.ANCHOR:
                self.anchor_bar = self.bars
            case Event.TEMPO:
                self.tempo = v.TEMPOS[value]

    def channels(self) -> list[int]:
        """The eight that go with the last token."""
        beat, tick = divmod(max(self._position, 0), v.bar_ticks(1, self._metre[1]))
        from_anchor = 0 if self.anchor_bar is None else min(self.bars - self.anchor_bar, v.BAR_CYCLE - 1) + 1
        lasts = self._instrument + 1, self._pitch + 1, self._velocity + 1
        return [self.bars % v.BAR_CYCLE, beat, tick, *lasts, int(self._accompanies), from_anchor]

    def choices(self) -> NDArray[np.bool_]:
        """The tokens that continue the example well. Its first note is the anchor."""
        events, last = self._next_events(), self.last
        allowed = np.isin(v.EVENT_OF, events)
        positions = allowed[FIRST[Event.POSITION] : FIRST[Event.POSITION + 1]]
        positions[: self._position + 1] = positions[self._length :] = False
        allowed[FIRST[Event.HOLD]] &= last == Event.PITCH or self._held < v.MOST_HOLDS * v.HOLD_TICKS
        return allowed

    def _next_events(self) -> list[Event]:
        # What may open a note once its position is known. An instrument and a velocity come before the first.
        after_instrument = [Event.VELOCITY, *[Event.PITCH] * (self._velocity >= 0)]
        after_position = [Event.INSTRUMENT, *after_instrument * (self._instrument >= 0)]
        fixed = {
            Event.START: [Event.TEMPO],
            Event.TEMPO: [Event.BAR],
            Event.ANCHOR: [Event.POSITION],
            Event.POSITION: after_position,
            Event.INSTRUMENT: after_instrument,
            Event.VELOCITY: [Event.PITCH],
            **{event: [Event.HOLD, Event.DURATION] for event in (Event.PITCH, Event.HOLD)},
        }
        if self.last in fixed:
            return fixed[self.last]
        if not self.metres:
            return [Event.METRE]
        opening = [Event.BAR, *[Event.METRE] * (self.last == Event.BAR)]
        if self.anchor_bar is None:
            return [*opening, Event.ANCHOR]
        return [*opening, Event.END, Event.POSITION, *after_position * (self._position >= 0)]
