"""Encodes notes as event tokens, and computes the state channels and the loss mask of those tokens.

The representation is close to REMI (Huang and Yang, 2020, "Pop Music Transformer"). Everything here is
vectorized, with no loop over notes. `decoding` is the inverse.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.plugin import Drop
from headrace.plugins.music import vocabulary as vocab
from headrace.plugins.music.records import DRUMS, NOTE_DTYPE, Metre, NoteArray
from headrace.plugins.music.vocabulary import FIRST_TOKEN, Event

IntArray = NDArray[np.int64]

_Slot = tuple[Event, Any, Any]
"""(event, value, repeats). The last two are scalars, or arrays with an entry for each bar or each note."""

# By index into `vocab.METRES`.
_TICKS_PER_BAR = np.array([vocab.bar_ticks(*metre) for metre in vocab.METRES])
_TICKS_PER_BEAT = np.array([vocab.bar_ticks(1, denominator) for _, denominator in vocab.METRES])

_TEMPO_ROW = -1
"""The instrument of a row that stands for a change of tempo, which sorts it before the notes at its time."""

_ACCOMPANIMENT_COLUMN = list(vocab.CHANNEL_SIZES).index("accompaniment") - 1  # among the state channels


class Bars(NamedTuple):
    """The bars of a piece. Each field has the shape `[bars]`."""

    starts: IntArray
    """In ticks."""
    metres: IntArray
    """As indices into `vocabulary.METRES`."""
    lengths: IntArray
    """In ticks."""


def to_ticks(quarters: Any) -> Any:
    """Round times in quarter notes to the nearest tick. A tie rounds up, even with floating-point error."""
    return np.floor(np.asarray(quarters) * vocab.TICKS_PER_QUARTER + 0.5 + 1e-6).astype(np.int64)


def compute_bars(metres: Sequence[Metre], last_tick: int) -> Bars:
    """Return the bars up to the one that holds `last_tick`, or raise `Drop` if they cannot be encoded.

    A change of metre starts a new bar, so the bar before it may be short.
    """
    metre_at = {int(to_ticks(time)): (numerator, denominator) for time, numerator, denominator in metres}
    changes = [tick for tick in metre_at if tick <= last_tick]
    sections = []
    num_bars = 0
    for change, next_change in zip(changes, [*list(metre_at)[1:], None], strict=False):
        metre = metre_at[change]
        if metre not in vocab.METRES:
            raise _out_of_vocabulary("the metre {}/{}".format(*metre))
        full_length = vocab.bar_ticks(*metre)
        end = min(next_change or last_tick + 1, last_tick + 1)
        num_bars += (end - change) // full_length
        if num_bars > vocab.MAX_BARS:
            raise _out_of_vocabulary(f"more than {vocab.MAX_BARS:,} bars")
        starts = np.arange(change, end, full_length)
        if next_change is None:
            lengths = np.full(len(starts), full_length)
        else:
            lengths = np.minimum(next_change - starts, full_length)
        sections.append((starts, np.full(len(starts), vocab.METRES.index(metre)), lengths))
    return Bars(*map(np.concatenate, zip(*sections, strict=True)))


def encode(
    example: NoteArray,
    accompaniment: NoteArray,
    metres: Sequence[Metre],
    tempo: float,
    tempo_changes: Sequence[tuple[float, float]] = (),
) -> NDArray[np.uint16]:
    """Return the event tokens of a piece, shape `[tokens]`. Raise `Drop` for any value out of vocabulary.

    1. Quantize the notes, and sort them into sections: each bar's accompaniment, and then its example. A
       change of tempo is sorted in among the example's notes, before those at its time.
    2. List the slots of a note and of a bar: the events that it may emit, in order, each with its value and
       its number of repeats. An event that is left out, such as an unchanged velocity, has 0 repeats.
    3. Fill a table of tokens and one of repeats, both `[bars + notes, slots]`, in which each bar's row comes
       just before the rows of its notes.
    4. Read the table row by row with `np.repeat`, and put START and TEMPO before it and END after it.
    """
    notes = np.concatenate([accompaniment, example])
    _check_ranges(notes, tempo)
    notes = np.concatenate(
        [notes, _tempos_as_notes(tempo, tempo_changes, int(to_ticks(notes["time"].max())))]
    )
    times = to_ticks(notes["time"])
    durations = np.maximum(to_ticks(notes["duration"]), 1)
    velocities = notes["velocity"] // vocab.VELOCITY_STEP
    bars = compute_bars(metres, int(times.max()))
    note_bars = np.searchsorted(bars.starts, times, side="right") - 1
    is_example = np.arange(len(notes)) >= len(accompaniment)
    sections = 2 * note_bars + is_example
    order = np.lexsort([velocities, durations, notes["pitch"], notes["instrument"], times, sections])
    notes, times, durations, velocities = notes[order], times[order], durations[order], velocities[order]
    note_bars, is_example, sections = note_bars[order], is_example[order], sections[order]

    is_note = notes["instrument"] != _TEMPO_ROW

    def differs_from_previous_note(values: NDArray[Any]) -> NDArray[np.bool_]:
        differs = np.zeros(len(notes), bool)
        differs[is_note] = _differs_from_previous(values[is_note])
        return differs

    is_section_start = _differs_from_previous(sections)
    is_section_end = np.append(is_section_start[1:], True)
    note_slots: list[_Slot] = [
        (Event.ACCOMPANIMENT, 0, is_section_start & ~is_example),
        (Event.ANCHOR, 0, notes["anchor"] & is_example),
        (Event.POSITION, times - bars.starts[note_bars], is_section_start | _differs_from_previous(times)),
        (Event.TEMPO, notes["pitch"], ~is_note),
        (Event.INSTRUMENT, notes["instrument"], differs_from_previous_note(notes["instrument"])),
        (Event.VELOCITY, velocities, differs_from_previous_note(velocities)),
        (Event.PITCH, notes["pitch"], is_note),
        (Event.HOLD, 0, (durations - 1) // vocab.HOLD_TICKS),
        (Event.DURATION, (durations - 1) % vocab.HOLD_TICKS, is_note),
        (Event.EXAMPLE, 0, is_section_end & ~is_example),
    ]
    bar_slots: list[_Slot] = [
        (Event.BAR, 0, 1),
        (Event.METRE, bars.metres, _differs_from_previous(bars.metres)),
        (Event.SHORT_BAR, bars.lengths, bars.lengths < _TICKS_PER_BAR[bars.metres]),
    ]

    # The row of a bar or a note is the number of bars and notes that precede it.
    bar_indices = np.arange(len(bars.starts))
    bar_rows = np.searchsorted(note_bars, bar_indices) + bar_indices
    note_rows = np.arange(len(notes)) + note_bars + 1
    tokens, repeats = np.zeros((2, len(bar_rows) + len(note_rows), len(note_slots)), np.int64)
    for rows, slots in ((bar_rows, bar_slots), (note_rows, note_slots)):
        for column, (event, value, count) in enumerate(slots):
            tokens[rows, column] = FIRST_TOKEN[event] + value
            repeats[rows, column] = count

    header = [FIRST_TOKEN[Event.START], FIRST_TOKEN[Event.TEMPO] + _quantize_tempo(tempo)]
    body = np.repeat(tokens.ravel(), repeats.ravel())
    return np.concatenate([header, body, [FIRST_TOKEN[Event.END]]]).astype(np.uint16)


def compute_state_channels(tokens: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the state after each token, shape `[tokens, 8]`. `vocabulary.CHANNEL_SIZES` lists the columns.

    A row depends only on its token and the earlier ones, so it reveals nothing that the model must predict.
    `EventDecoder.state_channels` computes the same values one token at a time.
    """
    events, values = vocab.EVENT_OF[tokens], vocab.VALUE_OF[tokens]
    indices = np.arange(len(tokens))

    def find_latest(*event_types: Event) -> IntArray:
        """Return for each token the index of the latest such event, or 0, which is the index of START."""
        is_match = np.zeros(len(Event), bool)
        is_match[list(event_types)] = True
        return np.maximum.accumulate(indices * is_match[events])

    def latest_value_plus_one(event: Event) -> Any:
        """Return for each token 1 + the value of the latest such event, or 0 if there was none."""
        latest = find_latest(event)
        return values[latest] + (latest > 0)

    bar = np.cumsum(events == Event.BAR)
    # The other three events have the value 0, so they reset the position.
    position = values[find_latest(Event.POSITION, Event.BAR, Event.ACCOMPANIMENT, Event.EXAMPLE)]
    beat, tick = np.divmod(position, _TICKS_PER_BEAT[values[find_latest(Event.METRE)]])
    instrument, pitch, velocity = map(latest_value_plus_one, (Event.INSTRUMENT, Event.PITCH, Event.VELOCITY))
    is_accompaniment = events[find_latest(Event.ACCOMPANIMENT, Event.EXAMPLE)] == Event.ACCOMPANIMENT
    anchor = find_latest(Event.ANCHOR)
    from_anchor = (np.minimum(bar - bar[anchor], vocab.BAR_CYCLE - 1) + 1) * (anchor > 0)
    columns = [bar % vocab.BAR_CYCLE, beat, tick, instrument, pitch, velocity, is_accompaniment, from_anchor]
    return np.stack([column.astype(np.uint8) for column in columns], axis=1)


def compute_loss_mask(tokens: NDArray[Any], state_channels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return which tokens are trained, shape `[tokens]`: those that the model samples during generation.

    START, the accompaniment and the two markers around it are context only.
    """
    is_marker = (tokens == FIRST_TOKEN[Event.START]) | (tokens == FIRST_TOKEN[Event.EXAMPLE])
    loss_mask: NDArray[np.bool_] = ~is_marker & (state_channels[:, _ACCOMPANIMENT_COLUMN] == 0)
    return loss_mask


def is_tempo_in_range(tempo: float) -> bool:
    return 0 <= _quantize_tempo(tempo) < len(vocab.TEMPOS)


def _tempos_as_notes(tempo: float, changes: Sequence[tuple[float, float]], last_tick: int) -> NoteArray:
    """Return a row for each change of the rounded tempo up to `last_tick`, with its value as the pitch."""
    if not changes:
        return np.empty(0, NOTE_DTYPE)
    times, factors = np.array(changes).T
    ticks = to_ticks(times)
    is_final = np.append(ticks[1:] != ticks[:-1], True) & (ticks <= last_tick)  # the last of each tick holds
    values = [_quantize_tempo(tempo * factor) for factor in (1, *factors[is_final].tolist())]
    values_in_range = np.clip(values, 0, len(vocab.TEMPOS) - 1)
    rows = np.zeros(len(values) - 1, NOTE_DTYPE)
    rows["time"], rows["pitch"], rows["instrument"] = times[is_final], values_in_range[1:], _TEMPO_ROW
    return rows.compress(np.diff(values_in_range) != 0)


def _quantize_tempo(tempo: float) -> int:
    """Return the index of the nearest of `vocab.TEMPOS`, which is out of range if the tempo is."""
    return math.floor((tempo - vocab.TEMPOS.start) / vocab.TEMPOS.step + 0.5)


def _differs_from_previous(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each value differs from the one before it. The first always does."""
    return np.append(True, values[1:] != values[:-1])


def _check_ranges(notes: NoteArray, tempo: float) -> None:
    """Raise `Drop` if the tempo or a field of a note is out of vocabulary."""
    if not is_tempo_in_range(tempo):
        raise _out_of_vocabulary(f"the tempo {tempo:.4g}")
    max_duration = (vocab.MAX_HOLDS + 1) * vocab.HOLD_TICKS / vocab.TICKS_PER_QUARTER
    limits = {
        "time": (0, 1e7),
        "duration": (0, max_duration),
        "pitch": (0, 127),
        "velocity": (1, 127),
        "instrument": (0, DRUMS),
    }
    for name, (low, high) in limits.items():
        out_of_range = notes[name][~((notes[name] >= low) & (notes[name] <= high))]  # which includes NaN
        if len(out_of_range):
            raise _out_of_vocabulary(f"a note with the {name} {out_of_range[0]:g}")


def _out_of_vocabulary(what: str) -> Drop:
    return Drop("beyond the vocabulary", f"it has {what}")
