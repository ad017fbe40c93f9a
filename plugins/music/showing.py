"""Shows a sample: as text, as a MIDI file and as a piano roll."""

import io
from collections.abc import Sequence
from itertools import groupby

from headrace.plugin import View
from headrace.plugins.music import vocabulary as v
from headrace.plugins.music.midi import write_midi
from headrace.plugins.music.reading import Note, Reader
from headrace.shards import Shard

_KEY_HEIGHT, _MARGIN, _WIDEST = 6, 28, 4000
_COLOURS = {False: "#1a9850", True: "#9aa5b1"}


class Viewer:
    """A sample can begin in the middle of its piece, so the reader goes through the samples before it."""

    def __init__(self) -> None:
        self._reader, self._row = Reader(), -1
        self._shard: Shard | None = None

    def view(self, shard: Shard, index: int) -> View:
        offsets = shard.column("offset")
        start = next(row for row in range(index, -1, -1) if not offsets[row])
        if shard is not self._shard or not start <= self._row < index:
            self._reader, self._shard, self._row = Reader([v.FIRST[v.Event.START]]), shard, start - 1
        reader, origin, bars = self._reader, 0, list[int]()
        while self._row < index:
            self._row, origin, bars = self._row + 1, reader.bar_start, []
            reader.notes.clear()
            for token in shard.tokens("input_ids", self._row)[1:].tolist():
                reader.read(token)
                bars += [reader.bar_start - origin] if reader.last == v.Event.BAR else []

        notes = [note._replace(time=note.time - origin) for note in reader.notes]
        metres = list({max(t - origin, 0): (max(t - origin, 0), n, d) for t, n, d in reader.metres}.values())
        ids, weights = (shard.tokens(name, index).tolist() for name in ("input_ids", "loss_weights"))
        words = [("\n" if token == v.FIRST[v.Event.BAR] else " ") + v.token_name(token) for token in ids]
        runs = [
            ("".join(word for word, _ in run), on)
            for on, run in groupby(zip(words, weights, strict=True), lambda p: p[1] > 0)
        ]
        texts = {name: shard.value(name, index) for name in ("id", "hash", "description")}
        fields = {
            **texts,
            "input_ids": ids,
            "trained": [text.strip() for text, on in runs if on],
            "channels": shard.tokens("channels", index).reshape(-1, 8).tolist(),
            "notes": [note._asdict() for note in reader.notes],
        }
        tempo = reader.tempo
        files = {".mid": lambda: write_midi(notes, metres, tempo), ".png": lambda: _piano_roll(notes, bars)}
        return View([(f"{texts['description']}\n", False), *runs], fields, files)


def _piano_roll(notes: Sequence[Note], bars: Sequence[int]) -> bytes:
    """A PNG with the example in green and the accompaniment in grey."""
    from PIL import Image, ImageDraw

    pitches, end = (
        [note.pitch for note in notes] or [60],
        max((n.time + n.duration for n in notes), default=0) + 1,
    )
    low, high, scale = min(pitches) - 2, max(pitches) + 2, min(1, _WIDEST / end)
    image = Image.new("RGB", (_MARGIN + int(end * scale) + 4, (high - low + 1) * _KEY_HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for pitch in (pitch for pitch in range(low, high + 1) if pitch % 12 == 0):
        bottom = (high - pitch + 1) * _KEY_HEIGHT
        draw.line([0, bottom, image.width, bottom], "#e4e4e4")
        draw.text((2, bottom - 11), v.pitch_name(pitch), "#555555")
    for tick in bars:
        draw.line([_MARGIN + tick * scale, 0, _MARGIN + tick * scale, image.height], "#e4e4e4")
    for note in sorted(notes, key=lambda note: not note.accompanies):
        left, top = _MARGIN + note.time * scale, (high - note.pitch) * _KEY_HEIGHT
        draw.rectangle(
            [left, top, left + max(note.duration * scale - 2, 1), top + _KEY_HEIGHT - 2],
            _COLOURS[note.accompanies],
        )
    sink = io.BytesIO()
    image.save(sink, "PNG")
    return sink.getvalue()
