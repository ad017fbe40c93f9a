"""Writes a MIDI file from a description, and an accompaniment if there is one."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, DynamicCache

from headrace.errors import JobError
from headrace.models.loading import load_model
from headrace.plugin import Drop, Generation, Notes
from headrace.plugins.music import encoding, vocabulary
from headrace.plugins.music.midi import read_midi, write_midi
from headrace.plugins.music.model import MusicModel
from headrace.plugins.music.reading import Reader
from headrace.plugins.music.records import NOTE
from headrace.plugins.music.vocabulary import FIRST, Event

log = logging.getLogger(__name__)

_TOKENS, _TOKENS_A_BAR, _SILENT_BARS = 1024, 256, 8
_WITHIN_A_NOTE = {Event.ANCHOR, Event.POSITION, Event.INSTRUMENT, Event.VELOCITY, Event.PITCH, Event.HOLD}


def generate(wanted: Generation) -> dict[str, Any]:
    given = _bars_of(wanted.given) if wanted.given else []
    model: MusicModel = load_model(MusicModel, wanted.model)
    ids = AutoTokenizer.from_pretrained(wanted.model.folder)(
        wanted.prompt, truncation=True, max_length=model.config.description_len
    )["input_ids"]
    writer = Writer(
        model,
        model.describe(ids or [0]),
        1.0 if wanted.temperature is None else wanted.temperature,
        wanted.seed,
    )
    if not writer.compose(given, wanted.max_tokens or max(_TOKENS, _TOKENS_A_BAR * len(given))):
        log.info(
            "The piece ends at the limit of tokens, after %d bars. --max-tokens raises it.",
            writer.reader.bars,
        )
    reader, out = writer.reader, wanted.out or _free_name()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(write_midi(reader.notes, reader.metres, reader.tempo))
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}.") from None
    notes = sum(not note.accompanies for note in reader.notes)
    return {
        "text": f"Wrote {notes:,} notes in {reader.bars:,} bars to {out}",
        "file": str(out),
        "notes": notes,
        "bars": reader.bars,
    }


class Writer:
    """Chooses only among the tokens that keep the piece well formed."""

    def __init__(self, model: MusicModel, description: torch.Tensor, temperature: float, seed: int) -> None:
        self._model, self._description, self._temperature = model, description, temperature
        self._random = torch.Generator().manual_seed(seed)
        self.reader = Reader()
        self._rows: list[list[int]] = []
        self._past, self._seen = DynamicCache(), 0

    def compose(self, given: list[list[int]], most: int) -> bool:
        """`given` is the opening, and then each bar of an accompaniment. Says whether the piece ended."""
        reader, last_bar = self.reader, len(given) - 1
        self._put([*given[0], *given[1]] if given else [FIRST[Event.START]])
        while most > 0 or reader.anchor_bar is None or reader.last in _WITHIN_A_NOTE:
            allowed, most = reader.choices(), most - 1
            if given:
                allowed &= vocabulary.EVENT_OF != Event.METRE
                allowed[FIRST[Event.END]] &= reader.bars == last_bar
            silent = reader.anchor_bar is None and reader.bars >= (last_bar if given else _SILENT_BARS)
            allowed[FIRST[Event.BAR]] &= not (silent or reader.bars == last_bar)
            token = self._choose(torch.from_numpy(allowed))
            self._put(given[reader.bars + 1] if given and token == FIRST[Event.BAR] else [token])
            if token == FIRST[Event.END]:
                return True
        return False

    def _put(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.reader.read(token)
            self._rows.append([token, *self.reader.channels()])

    @torch.no_grad()
    def _choose(self, allowed: torch.Tensor) -> int:
        limit = self._model.config.seq_len
        if len(self._rows) > limit:  # it goes on from the last half, as training continues a long piece
            self._rows, self._seen = self._rows[-max(limit // 2, 1) :], 0
        if len(self._rows) - self._seen != 1 or not self._seen:
            self._past, self._seen = DynamicCache(), 0
        rows = torch.tensor(self._rows[self._seen :], device=self._model.device)
        logits = (
            self._model(rows, [len(rows)], [self._description], self._past)[-1]
            .cpu()
            .masked_fill(~allowed, -torch.inf)
        )
        self._seen = len(self._rows)
        if not self._temperature:
            return int(logits.argmax())
        return int(
            torch.multinomial(
                ((logits - logits.max()) / self._temperature).softmax(0), 1, generator=self._random
            )
        )


def _bars_of(path: Path) -> list[list[int]]:
    try:
        score = read_midi(path.read_bytes(), Notes())
        if not score.voices:
            raise Drop("no notes")
        notes = np.concatenate([voice.notes for voice in score.voices])
        tokens = encoding.encode(np.empty(0, NOTE), notes, score.metres, score.tempo)[:-1]
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None
    except Drop as why:
        raise JobError(f"{path}: {why.reason}{f': {why.detail}' if why.detail else ''}.") from None
    return [each.tolist() for each in np.split(tokens, np.flatnonzero(tokens == FIRST[Event.BAR]))]


def _free_name() -> Path:
    names = (Path(f"generated-{number}.mid") for number in range(1, 10**9))
    return next(name for name in names if not name.exists())
