"""Decodes event tokens into notes one token at a time, and tells generation which tokens may come next."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.plugins.music import vocabulary as vocab
from headrace.plugins.music.vocabulary import FIRST_TOKEN, Event

_EVENT_AND_VALUE_OF = list(zip(map(Event, vocab.EVENT_OF.tolist()), vocab.VALUE_OF.tolist(), strict=True))

_UNSET = -1


class DecodedNote(NamedTuple):
    """A quantized note, with its time and duration in ticks. `inspect --json` prints these field names."""

    time: int
    duration: int
    pitch: int
    velocity: int
    instrument: int
    accompanies: bool
    """Whether it belongs to the accompaniment, and not to the example."""


class EventDecoder:
    """A state machine that rebuilds a piece from the tokens that it is fed, starting with `tokens`.

    It inverts `encoding.encode`. The tokens must be well formed, which it does not check.
    """

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.notes: list[DecodedNote] = []
        self.metres: list[tuple[int, int, int]] = []
        """The time signatures as (tick, numerator, denominator). The bar after a short bar also has one."""
        self.tempo = 120
        """The opening tempo."""
        self.tempo_changes: list[tuple[int, float]] = []
        """The later tempos as (tick, bpm)."""
        self.num_bars = 0
        """The number of bars begun so far, which is also the current bar's number, counted from 1."""
        self.bar_start = 0
        """The tick at which the current bar starts."""
        self.anchor_bar: int | None = None
        """The number of the anchor's bar, or None before the anchor."""
        self.last_event = Event.PAD
        self._metre: tuple[int, int] = (4, 4)
        self._bar_length = 0
        self._held_ticks = 0
        self._is_accompaniment = self._is_anchor_pending = False
        # The values of the latest such tokens. The position is unset again in each bar and section.
        self._position = self._instrument = self._pitch = self._velocity = _UNSET
        for token in tokens:
            self.feed(token)

    def feed(self, token: int) -> None:
        """Advance by one token. A DURATION token completes a note, and appends it to `notes`."""
        event, value = _EVENT_AND_VALUE_OF[token]
        self.last_event = event
        match event:
            case Event.DURATION:
                time = self.bar_start + self._position
                duration = self._held_ticks + value + 1
                velocity = vocab.dequantize_velocity(self._velocity)
                self.notes.append(
                    DecodedNote(
                        time, duration, self._pitch, velocity, self._instrument, self._is_accompaniment
                    )
                )
            case Event.PITCH:
                self._pitch = value
                self._is_anchor_pending = False
                self._held_ticks = 0
            case Event.POSITION:
                self._position = value
            case Event.VELOCITY:
                self._velocity = value
            case Event.INSTRUMENT:
                self._instrument = value
            case Event.HOLD:
                self._held_ticks += vocab.HOLD_TICKS
            case Event.BAR:
                self.num_bars += 1
                self.bar_start += self._bar_length
                self._position = _UNSET
                full_length = vocab.bar_ticks(*self._metre)
                if 0 < self._bar_length < full_length:  # only a time signature can end a bar early in MIDI
                    self.metres.append((self.bar_start, *self._metre))
                self._bar_length = full_length
            case Event.METRE:
                numerator, denominator = self._metre = vocab.METRES[value]
                self._bar_length = vocab.bar_ticks(numerator, denominator)
                self.metres = [metre for metre in self.metres if metre[0] < self.bar_start]
                self.metres.append((self.bar_start, numerator, denominator))
            case Event.SHORT_BAR:
                self._bar_length = value
            case Event.ACCOMPANIMENT | Event.EXAMPLE:
                self._is_accompaniment = event == Event.ACCOMPANIMENT
                self._position = _UNSET
            case Event.ANCHOR:
                self.anchor_bar = self.num_bars
                self._is_anchor_pending = True
            case Event.TEMPO if self.num_bars:
                self.tempo_changes.append((self.bar_start + self._position, vocab.TEMPOS[value]))
            case Event.TEMPO:
                self.tempo = vocab.TEMPOS[value]

    def state_channels(self) -> list[int]:
        """Return the eight state channels of the last token, as `encoding.compute_state_channels` does."""
        beat, tick = divmod(max(self._position, 0), vocab.bar_ticks(1, self._metre[1]))
        from_anchor = 0
        if self.anchor_bar is not None:
            from_anchor = min(self.num_bars - self.anchor_bar, vocab.BAR_CYCLE - 1) + 1
        return [
            self.num_bars % vocab.BAR_CYCLE,
            beat,
            tick,
            self._instrument + 1,
            self._pitch + 1,
            self._velocity + 1,
            int(self._is_accompaniment),
            from_anchor,
        ]

    def allowed_tokens(self) -> NDArray[np.bool_]:
        """Return a mask of the tokens that keep the example well formed, shape `[VOCAB_SIZE]`.

        The example's first note must be its anchor. A position must be later than the last one, and inside
        the bar. No token of an accompaniment is ever allowed.
        """
        allowed = np.isin(vocab.EVENT_OF, self._allowed_events())
        positions = allowed[FIRST_TOKEN[Event.POSITION] : FIRST_TOKEN[Event.POSITION + 1]]  # a view
        positions[: self._position + 1] = False
        positions[self._bar_length :] = False
        if self._held_ticks >= vocab.MAX_HOLDS * vocab.HOLD_TICKS:
            allowed[FIRST_TOKEN[Event.HOLD]] = False
        return allowed

    def _allowed_events(self) -> list[Event]:
        """Return the events that may follow the last one.

        A note is `[ANCHOR] [POSITION] [INSTRUMENT] [VELOCITY] PITCH HOLD* DURATION`. Its position, instrument
        and velocity may be left out once they are set. A change of tempo is `POSITION TEMPO`.
        """
        after_instrument = [Event.VELOCITY]
        if self._velocity != _UNSET:
            after_instrument.append(Event.PITCH)
        after_position = [Event.INSTRUMENT]
        if self._instrument != _UNSET:
            after_position += after_instrument
        successors = {
            Event.START: [Event.TEMPO],
            Event.ANCHOR: [Event.POSITION],
            Event.POSITION: after_position if self._is_anchor_pending else [*after_position, Event.TEMPO],
            Event.INSTRUMENT: after_instrument,
            Event.VELOCITY: [Event.PITCH],
            Event.PITCH: [Event.HOLD, Event.DURATION],
            Event.HOLD: [Event.HOLD, Event.DURATION],
        }
        if self.last_event in successors:
            return successors[self.last_event]

        # No note is in progress.
        if not self.num_bars:
            return [Event.BAR]
        if not self.metres:
            return [Event.METRE]
        events = [Event.BAR]
        if self.last_event == Event.BAR:
            events.append(Event.METRE)
        if self.anchor_bar is None:
            return [*events, Event.ANCHOR]
        events += [Event.END, Event.POSITION]
        if self._position != _UNSET:
            events += after_position
        return events
