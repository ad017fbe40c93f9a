"""Finds the note events that `symusic` would pair wrongly, or pass over without a word.

Some writers put a zero-length note's end before its start. Paired first in, first out, that start would take
the next note's end, and so stretch every later note of its pitch.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DELTA = rb"[\x80-\xff]{0,3}[\x00-\x7f]"
# A run of events with two data bytes. Its bytes below 128 come in threes: a delta's last, and those two.
_RUN = re.compile(rb"(?:%s[\x80-\xbf\xe0-\xef]?[\x00-\x7f]{2})++" % _DELTA)
_HEAD = re.compile(rb"(%s)([\x80-\xff]?)" % _DELTA)
_LENGTH = re.compile(_DELTA)


def repair(data: bytes) -> tuple[bytes, int, int]:
    """The file without such starts, their number, and that of the starts that nothing ends."""
    repaired, silenced, unended = bytearray(data), 0, 0
    for start, end in _tracks(data):
        found = list(_note_events(data, start, end))
        if not found:
            continue
        times, keys, steps, places = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(keys, kind="stable")
        # While every key's events pair up, the number of sounding notes never falls below 0 and ends at 0.
        if not (np.bincount(keys, steps).any() or (np.cumsum(steps[order]) < 0).any()):
            continue
        sounding: dict[int, int] = {}
        stray_end: dict[int, int] = {}
        left = dict(enumerate(np.bincount(keys, steps).astype(int).tolist()))
        for time, key, step, place in zip(
            *(each.tolist() for each in (times, keys, steps, places)), strict=True
        ):
            # Some writers end a key before every start. Then there are ends enough, and none is a note's.
            if step > 0 and stray_end.pop(key, None) == time and left[key] > 0:
                repaired[place], silenced = 0, silenced + 1
            elif step > 0 or sounding.get(key):
                sounding[key] = sounding.get(key, 0) + step
            else:
                stray_end[key] = time
            left[key] -= step
        unended += sum(sounding.values())
    return bytes(repaired), silenced, unended


def _tracks(data: bytes) -> Iterator[tuple[int, int]]:
    place = 0
    while place + 8 <= len(data):
        end = place + 8 + int.from_bytes(data[place + 4 : place + 8])
        if data.startswith(b"MTrk", place):
            yield place + 8, min(end, len(data))
        place = end


def _note_events(data: bytes, place: int, end: int) -> Iterator[tuple[NDArray[Any], ...]]:
    """In runs: each event's time, its channel and pitch, 1 for a start or -1, and its velocity's place."""
    time = status = 0
    while head := _HEAD.match(data, place, end):
        own = head[2][0] if head[2] else status
        if own >= 0xF0:
            length = _LENGTH.match(data, head.end() + (own == 0xFF), end)
            time, place = time + _number(head[1]), length.end() + _number(length[0]) if length else end
        elif 0xC0 <= own < 0xE0:
            time, place, status = time + _number(head[1]), head.end() + 1, own
        elif run := _RUN.match(data, place, end):
            raw = np.frombuffer(data, np.uint8, run.end() - place, place).astype(np.int64)
            delta_ends, firsts, seconds = np.flatnonzero(raw < 128).reshape(-1, 3).T
            deltas, sizes = raw[delta_ends], delta_ends - np.append(0, seconds[:-1] + 1)
            for back in range(1, int(sizes.max()) + 1):
                deltas += (raw[delta_ends - back] & 127) * (sizes >= back) << 7 * back
            stated = np.maximum.accumulate((firsts - 1) * (firsts - 1 > delta_ends))
            statuses, times = np.where(stated > 0, raw[stated], status), time + np.cumsum(deltas)
            steps, notes = np.where((statuses >> 4 == 9) & (raw[seconds] > 0), 1, -1), statuses >> 5 == 4
            yield tuple(
                each[notes] for each in (times, (statuses & 15) << 7 | raw[firsts], steps, place + seconds)
            )
            time, place, status = int(times[-1]), run.end(), int(statuses[-1])
        else:
            return


def _number(digits: bytes) -> int:
    return sum((digit & 127) << 7 * place for place, digit in enumerate(reversed(digits)))
