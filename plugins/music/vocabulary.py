"""The event tokens, and the eight channels beside them. docs/reference/data/music.md gives their order.

Stored shards and models depend on these numbers, so a change needs a new `VERSION`.
"""

from enum import IntEnum
from itertools import accumulate

import numpy as np

VERSION = 1

TICKS = 24
"""In a quarter note. That holds 32nd notes and the triplets of 32nds."""
_LONGEST_BAR = 16 * TICKS
HOLD_TICKS = 4 * TICKS
MOST_HOLDS = 64
MOST_BARS = 20_000
VELOCITY_STEP = 4
TEMPOS = range(20, 324, 4)
METRES: list[tuple[int, int]] = [
    (n, d) for d in (1, 2, 4, 8, 16, 32) for n in range(1, 33) if n * 4 * TICKS // d <= _LONGEST_BAR
]


class Event(IntEnum):
    PAD = 0
    START = 1
    END = 2
    BAR = 3
    ACCOMPANIMENT = 4
    EXAMPLE = 5
    ANCHOR = 6
    HOLD = 7
    TEMPO = 8
    METRE = 9
    SHORT_BAR = 10
    POSITION = 11
    INSTRUMENT = 12
    VELOCITY = 13
    PITCH = 14
    DURATION = 15


_COUNTS = [
    *[1] * 8,
    len(TEMPOS),
    len(METRES),
    _LONGEST_BAR,
    _LONGEST_BAR,
    129,
    128 // VELOCITY_STEP,
    128,
    HOLD_TICKS,
]
FIRST = list(accumulate(_COUNTS, initial=0))
"""An event with the value v is the token FIRST[event] + v."""
SIZE = FIRST[-1]
EVENT_OF = np.repeat(np.arange(len(_COUNTS), dtype=np.uint8), _COUNTS)
VALUE_OF = np.concatenate([np.arange(count, dtype=np.int16) for count in _COUNTS])

BAR_CYCLE = 64
CHANNELS = {
    "event": SIZE,
    "bar": BAR_CYCLE,
    "beat": 32,
    "tick": 4 * TICKS,
    "instrument": 1 + 129,  # in these, 0 means none yet
    "pitch": 1 + 128,
    "velocity": 1 + 128 // VELOCITY_STEP,
    "accompaniment": 2,
    "from_anchor": 1 + BAR_CYCLE,
}
"""Each channel's number of values."""


def bar_ticks(numerator: int, denominator: int) -> int:
    return numerator * 4 * TICKS // denominator


def pitch_name(pitch: int) -> str:
    return f"{['C', 'C#', 'D', 'Eb', 'E', 'F', 'F#', 'G', 'Ab', 'A', 'Bb', 'B'][pitch % 12]}{pitch // 12 - 1}"


def token_name(token: int) -> str:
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
            return f"v{value * VELOCITY_STEP + VELOCITY_STEP // 2}"
        case Event.PITCH:
            return pitch_name(value)
        case Event.DURATION:
            return f"+{value + 1}"
    return f"<{event.name.lower()}>"
