"""The vocabulary of event tokens, and the channels that make up the model's input at each position.

docs/reference/data/music.md describes the order of tokens in a sequence. Stored shards and models depend on
the numbers here, so any change needs a new `VERSION`.
"""

from enum import IntEnum
from itertools import accumulate

import numpy as np

VERSION = 1

TICKS_PER_QUARTER = 24
"""The resolution of time, which holds 32nd notes and their triplets exactly."""
_MAX_BAR_TICKS = 16 * TICKS_PER_QUARTER
HOLD_TICKS = 4 * TICKS_PER_QUARTER
"""The longest duration of one DURATION token, and what each HOLD token adds to it."""
MAX_HOLDS = 64
"""The most HOLD tokens in one note."""
MAX_BARS = 20_000
VELOCITY_STEP = 4
"""The width of a velocity bin."""
TEMPOS = range(20, 324, 4)
"""The tempo in bpm of each TEMPO value."""
METRES: list[tuple[int, int]] = [
    (numerator, denominator)
    for denominator in (1, 2, 4, 8, 16, 32)
    for numerator in range(1, 33)
    if numerator * 4 * TICKS_PER_QUARTER // denominator <= _MAX_BAR_TICKS
]
"""The time signature of each METRE value."""


class Event(IntEnum):
    """The type of a token. Those from TEMPO on also carry a value, and have one token for each value."""

    PAD = 0
    START = 1
    END = 2
    BAR = 3  # starts a bar
    ACCOMPANIMENT = 4  # starts a bar's accompaniment
    EXAMPLE = 5  # ends that accompaniment, so that the notes to learn follow
    ANCHOR = 6  # precedes the note from which the description applies
    HOLD = 7  # adds HOLD_TICKS to the DURATION that follows
    TEMPO = 8  # an index into TEMPOS
    METRE = 9  # an index into METRES
    SHORT_BAR = 10  # the length in ticks of a bar that a change of metre cuts short
    POSITION = 11  # the onset of the next notes, in ticks from the start of the bar
    INSTRUMENT = 12  # a General MIDI program, or 128 for drums
    VELOCITY = 13  # the MIDI velocity // VELOCITY_STEP
    PITCH = 14  # the MIDI note number
    DURATION = 15  # the duration in ticks, less 1; it completes a note


_NUM_VALUES_BY_EVENT = {
    Event.TEMPO: len(TEMPOS),
    Event.METRE: len(METRES),
    Event.SHORT_BAR: _MAX_BAR_TICKS,
    Event.POSITION: _MAX_BAR_TICKS,
    Event.INSTRUMENT: 129,
    Event.VELOCITY: 128 // VELOCITY_STEP,
    Event.PITCH: 128,
    Event.DURATION: HOLD_TICKS,
}
_NUM_TOKENS = [_NUM_VALUES_BY_EVENT.get(event, 1) for event in Event]

FIRST_TOKEN = list(accumulate(_NUM_TOKENS, initial=0))
"""The first token id of each event. An event with a value is the token `FIRST_TOKEN[event] + value`."""
VOCAB_SIZE = FIRST_TOKEN[-1]
EVENT_OF = np.repeat(np.arange(len(Event), dtype=np.uint8), _NUM_TOKENS)
"""The event of each token id, shape `[VOCAB_SIZE]`."""
VALUE_OF = np.concatenate([np.arange(count, dtype=np.int16) for count in _NUM_TOKENS])
"""The value of each token id, shape `[VOCAB_SIZE]`. It is 0 for an event without values."""

BAR_CYCLE = 64
"""The bar count at which the `bar` channel wraps around, and the `from_anchor` channel saturates."""
CHANNEL_SIZES = {
    "event": VOCAB_SIZE,  # the token id
    "bar": BAR_CYCLE,
    "beat": 32,  # within the bar, in units of the metre's denominator
    "tick": 4 * TICKS_PER_QUARTER,  # within the beat
    "instrument": 1 + 129,  # this and the next two are 1 + the latest value, or 0 before the first
    "pitch": 1 + 128,
    "velocity": 1 + 128 // VELOCITY_STEP,
    "accompaniment": 2,  # 1 from an ACCOMPANIMENT token until its EXAMPLE token
    "from_anchor": 1 + BAR_CYCLE,  # 1 + the bars since the anchor, or 0 before it
}
"""The number of values in each channel of the model's input, in the order of the channels."""
NUM_STATE_CHANNELS = len(CHANNEL_SIZES) - 1
"""The channels after `event` are the state channels. They follow from the tokens, and are never predicted."""

_PITCH_CLASS_NAMES = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")


def bar_ticks(numerator: int, denominator: int) -> int:
    """Return the length in ticks of a full bar in this time signature."""
    return numerator * 4 * TICKS_PER_QUARTER // denominator


def dequantize_velocity(value: int) -> int:
    """Return the MIDI velocity in the middle of the bin of a VELOCITY value."""
    return value * VELOCITY_STEP + VELOCITY_STEP // 2


def pitch_name(pitch: int) -> str:
    """Return the name of a MIDI note number in scientific pitch notation, in which 60 is `C4`."""
    return f"{_PITCH_CLASS_NAMES[pitch % 12]}{pitch // 12 - 1}"


def token_name(token: int) -> str:
    """Return a token as `headrace inspect` prints it, such as `<bar>`, `@24` or `C4`."""
    event, value = Event(EVENT_OF[token]), int(VALUE_OF[token])
    match event:
        case Event.TEMPO:
            return f"{TEMPOS[value]}bpm"
        case Event.METRE:
            return "{}/{}".format(*METRES[value])
        case Event.SHORT_BAR:
            return f"short:{value}"
        case Event.POSITION:
            return f"@{value}"
        case Event.INSTRUMENT:
            return "drums" if value == 128 else f"program:{value}"
        case Event.VELOCITY:
            return f"v{dequantize_velocity(value)}"
        case Event.PITCH:
            return pitch_name(value)
        case Event.DURATION:
            return f"+{value + 1}"
    return f"<{event.name.lower()}>"
