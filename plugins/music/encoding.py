"""Turns notes into event tokens, and those into channels, with no loop over notes. `reading` undoes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.plugin import Drop
from headrace.plugins.music import vocabulary as v
from headrace.plugins.music.records import DRUMS, Metre, Notes
from headrace.plugins.music.vocabulary import FIRST, Event

Ints = NDArray[np.int64]
_Slots = list[tuple[Event, Any, Any]]
"""(event, its value, how often it stands)"""

_BEAT_TICKS = np.array([v.bar_ticks(1, denominator) for _, denominator in v.METRES])


def to_ticks(quarters: Any) -> Any:
    """The nearest tick, and of two the later, whatever the rounding of the float."""
    return np.floor(np.asarray(quarters) * v.TICKS + 0.5 + 1e-6).astype(np.int64)


def bars(metres: Sequence[Metre], last_tick: int) -> tuple[Ints, Ints, Ints]:
    """The start, metre and length of each bar, through the one that holds `last_tick`.

    A new metre starts a new bar, so the one before it may be short.
    """
    changes = {int(to_ticks(time)): (numerator, denominator) for time, numerator, denominator in metres}
    firsts = [tick for tick in changes if tick <= last_tick]
    columns, total = [], 0
    for first, following in zip(firsts, [*list(changes)[1:], None], strict=False):
        if changes[first] not in v.METRES:
            raise _beyond("the metre {}/{}".format(*changes[first]))
        size, end = v.bar_ticks(*changes[first]), min(following or last_tick + 1, last_tick + 1)
        if (total := total + (end - first) // size) > v.MOST_BARS:
            raise _beyond(f"more than {v.MOST_BARS:,} bars")
        starts = np.arange(first, end, size)
        lengths = np.full(len(starts), size) if following is None else np.minimum(following - starts, size)
        columns.append((starts, np.full(len(starts), v.METRES.index(changes[first])), lengths))
    starts, numbers, lengths = map(np.concatenate, zip(*columns, strict=True))
    return starts, numbers, lengths


def encode(example: Notes, accompaniment: Notes, metres: Sequence[Metre], tempo: float) -> NDArray[np.uint16]:
    """Strict: raises `Drop` for whatever the vocabulary cannot hold."""
    notes = np.concatenate([accompaniment, example])
    _check(notes, tempo)
    times, durations = to_ticks(notes["time"]), np.maximum(to_ticks(notes["duration"]), 1)
    starts, metre, lengths = bars(metres, int(times.max()))
    bar, learned = (
        np.searchsorted(starts, times, side="right") - 1,
        np.arange(len(notes)) >= len(accompaniment),
    )
    section = 2 * bar + learned
    velocity = notes["velocity"] // v.VELOCITY_STEP
    order = np.lexsort([velocity, durations, notes["pitch"], notes["instrument"], times, section])
    notes, times, durations, velocity = notes[order], times[order], durations[order], velocity[order]
    bar, learned, section = bar[order], learned[order], section[order]

    opens = _changes(section)
    per_note: _Slots = [
        (Event.ACCOMPANIMENT, 0, opens & ~learned),
        (Event.ANCHOR, 0, notes["anchor"] & learned),
        (Event.POSITION, times - starts[bar], opens | _changes(times)),
        (Event.INSTRUMENT, notes["instrument"], _changes(notes["instrument"])),
        (Event.VELOCITY, velocity, _changes(velocity)),
        (Event.PITCH, notes["pitch"], 1),
        (Event.HOLD, 0, (durations - 1) // v.HOLD_TICKS),
        (Event.DURATION, (durations - 1) % v.HOLD_TICKS, 1),
        (Event.EXAMPLE, 0, np.append(opens[1:], True) & ~learned),
    ]
    whole = np.array([v.bar_ticks(*each) for each in v.METRES])[metre]
    per_bar: _Slots = [
        (Event.BAR, 0, 1),
        (Event.METRE, metre, _changes(metre)),
        (Event.SHORT_BAR, lengths, lengths < whole),
    ]

    # A line of slots for each bar and each note, with every bar's line before its notes'.
    lines = (
        np.searchsorted(bar, np.arange(len(starts))) + np.arange(len(starts)),
        np.arange(len(notes)) + bar + 1,
    )
    tokens, counts = np.zeros((2, len(starts) + len(notes), len(per_note)), np.int64)
    for places, slots in zip(lines, (per_bar, per_note), strict=True):
        for slot, (event, value, count) in enumerate(slots):
            tokens[places, slot], counts[places, slot] = FIRST[event] + value, count
    opening = [FIRST[Event.START], FIRST[Event.TEMPO] + _tempo_number(tempo)]
    return np.concatenate([opening, np.repeat(tokens.ravel(), counts.ravel()), [FIRST[Event.END]]]).astype(
        np.uint16
    )


def channels(tokens: NDArray[Any]) -> NDArray[np.uint8]:
    """[tokens, 8]: the state after each token, which only that token and earlier ones decide."""
    events, values, places = v.EVENT_OF[tokens], v.VALUE_OF[tokens], np.arange(len(tokens))

    def latest(*wanted: Event) -> Ints:
        """For each place, that of the last such event, or 0, where START stands."""
        among = np.zeros(len(Event), bool)
        among[list(wanted)] = True
        return np.maximum.accumulate(places * among[events])

    def one_more_than_last(event: Event) -> Any:
        found = latest(event)
        return values[found] + (found > 0)

    bar = np.cumsum(events == Event.BAR)
    position = values[latest(Event.POSITION, Event.BAR, Event.ACCOMPANIMENT, Event.EXAMPLE)]
    beat, tick = np.divmod(position, _BEAT_TICKS[values[latest(Event.METRE)]])
    accompanying = events[latest(Event.ACCOMPANIMENT, Event.EXAMPLE)] == Event.ACCOMPANIMENT
    anchor = latest(Event.ANCHOR)
    from_anchor = (np.minimum(bar - bar[anchor], v.BAR_CYCLE - 1) + 1) * (anchor > 0)
    lasts = map(one_more_than_last, (Event.INSTRUMENT, Event.PITCH, Event.VELOCITY))
    columns = [bar % v.BAR_CYCLE, beat, tick, *lasts, accompanying, from_anchor]
    return np.stack([column.astype(np.uint8) for column in columns], axis=1)


def trained(tokens: NDArray[Any], states: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """All that generation must choose. The accompaniment and the tokens around it are given."""
    given = (tokens == FIRST[Event.START]) | (tokens == FIRST[Event.EXAMPLE])
    chosen: NDArray[np.bool_] = ~given & (states[:, list(v.CHANNELS).index("accompaniment") - 1] == 0)
    return chosen


def _tempo_number(tempo: float) -> int:
    return int(np.floor((tempo - v.TEMPOS.start) / v.TEMPOS.step + 0.5))


def _changes(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.append(True, values[1:] != values[:-1])


def _check(notes: Notes, tempo: float) -> None:
    if not 0 <= _tempo_number(tempo) < len(v.TEMPOS):
        raise _beyond(f"the tempo {tempo:.4g}")
    longest = (v.MOST_HOLDS + 1) * v.HOLD_TICKS / v.TICKS
    limits = {
        "time": (0, 1e7),
        "duration": (0, longest),
        "pitch": (0, 127),
        "velocity": (1, 127),
        "instrument": (0, DRUMS),
    }
    for name, (lowest, highest) in limits.items():
        outside = notes[name][~((notes[name] >= lowest) & (notes[name] <= highest))]
        if len(outside):
            raise _beyond(f"a note with the {name} {outside[0]:g}")


def _beyond(what: str) -> Drop:
    return Drop("beyond the vocabulary", f"it has {what}")
