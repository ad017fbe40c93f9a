"""Renders a sample for `headrace inspect` and the report: as text, as a MIDI file and as a piano roll."""

import io
from collections.abc import Sequence
from itertools import groupby

from headrace.plugin import View
from headrace.plugins.music import vocabulary as vocab
from headrace.plugins.music.decoding import DecodedNote, EventDecoder
from headrace.plugins.music.midi import write_midi
from headrace.plugins.music.vocabulary import FIRST_TOKEN, Event
from headrace.shards import Shard

# In pixels.
_KEY_HEIGHT = 6
_LEFT_MARGIN = 28
_MAX_ROLL_WIDTH = 4000

_EXAMPLE_COLOR = "#1a9850"
_ACCOMPANIMENT_COLOR = "#9aa5b1"
_GRID_COLOR = "#e4e4e4"
_LABEL_COLOR = "#555555"


class Viewer:
    """Builds the `View` of a shard's row.

    A row can begin in the middle of its example, so the example's earlier rows are decoded first. The decoder
    is kept between calls, so that viewing rows in order decodes each of them only once.
    """

    def __init__(self) -> None:
        self._decoder = EventDecoder()
        self._shard: Shard | None = None
        self._last_decoded_row = -1

    def view(self, shard: Shard, index: int) -> View:
        """Describe the row at `index`. In its files, time 0 is the start of the bar in which it begins."""
        self._seek(shard, index)
        decoder = self._decoder
        start_tick = decoder.bar_start
        bar_lines = [tick - start_tick for tick in self._decode_next_row(shard)]
        notes = [note._replace(time=note.time - start_tick) for note in decoder.notes]
        # All metres up to `start_tick` land on tick 0, where the last of them wins.
        metre_at = {
            max(tick - start_tick, 0): (numerator, denominator)
            for tick, numerator, denominator in decoder.metres
        }
        metres = [(tick, *metre) for tick, metre in metre_at.items()]
        tempo_at = {
            max(tick - start_tick, 0): bpm for tick, bpm in [(0, decoder.tempo), *decoder.tempo_changes]
        }
        tempo = tempo_at.pop(0)

        input_ids = shard.tokens("input_ids", index).tolist()
        segments = _render_tokens(input_ids, shard.tokens("loss_weights", index).tolist())
        description = shard.value("description", index)
        fields = {
            "id": shard.value("id", index),
            "hash": shard.value("hash", index),
            "description": description,
            "input_ids": input_ids,
            "trained": [text.strip() for text, is_trained in segments if is_trained],
            "channels": shard.tokens("channels", index).reshape(-1, vocab.NUM_STATE_CHANNELS).tolist(),
            "notes": [note._asdict() for note in decoder.notes],
        }
        files = {
            ".mid": lambda: write_midi(notes, metres, tempo, list(tempo_at.items())),
            ".png": lambda: _draw_piano_roll(notes, bar_lines),
        }
        return View([(f"{description}\n", False), *segments], fields, files)

    def _seek(self, shard: Shard, index: int) -> None:
        """Bring the decoder to the start of the row at `index`, from the start of its example if need be."""
        offsets = shard.column("offset")
        first_row = next(row for row in range(index, -1, -1) if not offsets[row])
        if shard is not self._shard or not first_row <= self._last_decoded_row < index:
            self._decoder = EventDecoder([FIRST_TOKEN[Event.START]])
            self._shard = shard
            self._last_decoded_row = first_row - 1
        while self._last_decoded_row < index - 1:
            self._decode_next_row(shard)

    def _decode_next_row(self, shard: Shard) -> list[int]:
        """Decode one row, leaving only its notes in the decoder, and return the ticks of its bar lines."""
        decoder = self._decoder
        decoder.notes.clear()
        self._last_decoded_row += 1
        bar_starts = []
        # The first token has been fed already: it is START, or the last token of the row before.
        for token in shard.tokens("input_ids", self._last_decoded_row)[1:].tolist():
            decoder.feed(token)
            if decoder.last_event == Event.BAR:
                bar_starts.append(decoder.bar_start)
        return bar_starts


def _render_tokens(tokens: Sequence[int], loss_weights: Sequence[float]) -> list[tuple[str, bool]]:
    """Return the tokens' names as `View.segments`, with each bar on a new line."""
    words = [("\n" if token == FIRST_TOKEN[Event.BAR] else " ") + vocab.token_name(token) for token in tokens]
    runs = groupby(zip(words, loss_weights, strict=True), lambda pair: pair[1] > 0)
    return [("".join(word for word, _ in run), is_trained) for is_trained, run in runs]


def _draw_piano_roll(notes: Sequence[DecodedNote], bar_lines: Sequence[int]) -> bytes:
    """Return a PNG with the example in green, the accompaniment in gray, and lines at each C and bar."""
    from PIL import Image, ImageDraw

    pitches = [note.pitch for note in notes] or [60]
    low, high = min(pitches) - 2, max(pitches) + 2
    end_tick = max((note.time + note.duration for note in notes), default=0) + 1
    pixels_per_tick = min(1, _MAX_ROLL_WIDTH / end_tick)
    width = _LEFT_MARGIN + int(end_tick * pixels_per_tick) + 4
    image = Image.new("RGB", (width, (high - low + 1) * _KEY_HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    for pitch in range(low, high + 1):
        if pitch % 12 == 0:
            bottom = (high - pitch + 1) * _KEY_HEIGHT
            draw.line([0, bottom, image.width, bottom], _GRID_COLOR)
            draw.text((2, bottom - 11), vocab.pitch_name(pitch), _LABEL_COLOR)
    for tick in bar_lines:
        x = _LEFT_MARGIN + tick * pixels_per_tick
        draw.line([x, 0, x, image.height], _GRID_COLOR)
    for note in sorted(notes, key=lambda note: not note.accompanies):  # the example is drawn on top
        left = _LEFT_MARGIN + note.time * pixels_per_tick
        top = (high - note.pitch) * _KEY_HEIGHT
        draw.rectangle(
            [left, top, left + max(note.duration * pixels_per_tick - 2, 1), top + _KEY_HEIGHT - 2],
            _ACCOMPANIMENT_COLOR if note.accompanies else _EXAMPLE_COLOR,
        )
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
