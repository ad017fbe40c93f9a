"""Generates a MIDI file from a description and an optional accompaniment, by constrained sampling."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer, DynamicCache

from headrace.errors import JobError
from headrace.models.loading import LoadOptions, load_model
from headrace.plugin import Drop, Generation, Notes
from headrace.plugins.music.decoding import EventDecoder
from headrace.plugins.music.encoding import encode, to_ticks
from headrace.plugins.music.midi import read_midi, write_midi
from headrace.plugins.music.model import MusicModel
from headrace.plugins.music.records import NOTE_DTYPE
from headrace.plugins.music.vocabulary import EVENT_OF, FIRST_TOKEN, Event

log = logging.getLogger(__name__)

_DEFAULT_MAX_TOKENS = 1024
_DEFAULT_MAX_TOKENS_PER_BAR = 256  # raises the default for a long accompaniment
_MAX_FIRST_NOTE_BAR = 8  # without an accompaniment
_MID_NOTE_EVENTS = {Event.ANCHOR, Event.POSITION, Event.INSTRUMENT, Event.VELOCITY, Event.PITCH, Event.HOLD}


class Accompaniment(NamedTuple):
    """The tokens of an accompaniment, which are forced during generation."""

    header: list[int]
    """START and the tempo."""
    bars: list[list[int]]
    """For each bar, the tokens from its BAR to where the example's notes would begin."""
    tempo_changes: list[tuple[int, float]]
    """Its later tempos, as `EventDecoder` has them. They are written to the file as they are."""


def generate(request: Generation) -> dict[str, Any]:
    """Sample a piece, write it as a MIDI file, and return the result of `headrace generate`."""
    accompaniment = _read_accompaniment(request.given) if request.given else None
    model: MusicModel = load_model(AutoModel, request.model, LoadOptions.for_inference("fp32"))
    tokenizer = AutoTokenizer.from_pretrained(request.model.folder)
    prompt_ids = tokenizer(request.prompt, truncation=True, max_length=model.config.description_len)[
        "input_ids"
    ]
    temperature = 1.0 if request.temperature is None else request.temperature
    sampler = ConstrainedSampler(model, model.describe(prompt_ids or [0]), temperature, request.seed)

    default_max_tokens = _DEFAULT_MAX_TOKENS
    if accompaniment:
        default_max_tokens = max(
            default_max_tokens, _DEFAULT_MAX_TOKENS_PER_BAR * (len(accompaniment.bars) + 1)
        )
    has_ended = sampler.sample_piece(accompaniment, request.max_tokens or default_max_tokens)
    piece = sampler.decoder
    if not has_ended:
        log.info(
            "The piece ends at the limit of tokens, after %d bars. --max-tokens raises it.", piece.num_bars
        )

    path = request.out or _find_unused_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempo_changes = accompaniment.tempo_changes if accompaniment else piece.tempo_changes
        path.write_bytes(write_midi(piece.notes, piece.metres, piece.tempo, tempo_changes))
    except OSError as error:
        raise JobError(f"Cannot write {path}: {error.strerror}.") from None
    num_notes = sum(not note.accompanies for note in piece.notes)
    return {
        "text": f"Wrote {num_notes:,} notes in {piece.num_bars:,} bars to {path}",
        "file": str(path),
        "notes": num_notes,
        "bars": piece.num_bars,
    }


class ConstrainedSampler:
    """Samples one piece from a model, masking the tokens that would make it malformed.

    `description` is what `MusicModel.describe` returned. A `temperature` of 0 means greedy decoding.
    """

    def __init__(self, model: MusicModel, description: torch.Tensor, temperature: float, seed: int) -> None:
        self.decoder = EventDecoder()
        """Holds the piece so far."""
        self._model = model
        self._description = description
        self._temperature = temperature
        self._generator = torch.Generator().manual_seed(seed)
        self._context: list[list[int]] = []  # the model's input, [tokens, 9]
        self._kv_cache = DynamicCache()
        self._num_cached = 0

    def sample_piece(self, accompaniment: Accompaniment | None, max_tokens: int) -> bool:
        """Sample into `decoder`, and return whether the model ended the piece before the limit did.

        Whenever the model starts a bar, the accompaniment of that bar is inserted. Only sampled tokens count
        towards `max_tokens`, which is exceeded as far as needed to finish a note and to have at least one.
        """
        decoder = self.decoder
        if accompaniment:
            self._append([*accompaniment.header, *accompaniment.bars[0]])
        else:
            self._append([FIRST_TOKEN[Event.START]])
        num_sampled = 0
        while (
            num_sampled < max_tokens or decoder.anchor_bar is None or decoder.last_event in _MID_NOTE_EVENTS
        ):
            token = self._sample_token(torch.from_numpy(self._allowed_tokens(accompaniment)))
            num_sampled += 1
            if accompaniment and token == FIRST_TOKEN[Event.BAR]:
                self._append(accompaniment.bars[decoder.num_bars])
            else:
                self._append([token])
            if token == FIRST_TOKEN[Event.END]:
                return True
        return False

    def _allowed_tokens(self, accompaniment: Accompaniment | None) -> NDArray[np.bool_]:
        """Return the decoder's mask, narrowed to keep the accompaniment's bars, or to end a long silence."""
        decoder = self.decoder
        allowed = decoder.allowed_tokens()
        if decoder.num_bars and (accompaniment or not self._model.config.has_tempo_changes):
            allowed &= EVENT_OF != Event.TEMPO
        if accompaniment:
            is_last_bar = decoder.num_bars == len(accompaniment.bars)
            allowed &= EVENT_OF != Event.METRE
            allowed[FIRST_TOKEN[Event.END]] &= is_last_bar
            allowed[FIRST_TOKEN[Event.BAR]] &= not is_last_bar
        elif decoder.anchor_bar is None and decoder.num_bars >= _MAX_FIRST_NOTE_BAR:
            allowed[FIRST_TOKEN[Event.BAR]] = False
        return allowed

    def _append(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self.decoder.feed(token)
            self._context.append([token, *self.decoder.state_channels()])

    @torch.no_grad()
    def _sample_token(self, allowed: torch.Tensor) -> int:
        """Run the model on the context, and sample one of the `allowed` tokens, a `[VOCAB_SIZE]` mask."""
        seq_len = self._model.config.seq_len
        if len(self._context) > seq_len:
            # Keep the last half. Training also has samples that begin in the middle of a piece.
            self._context = self._context[-max(seq_len // 2, 1) :]
            self._num_cached = 0
        # The model extends a filled cache by one token only, so after several it starts again.
        if len(self._context) - self._num_cached != 1 or not self._num_cached:
            self._kv_cache = DynamicCache()
            self._num_cached = 0
        channels = torch.tensor(self._context[self._num_cached :], device=self._model.device)
        logits = self._model(channels, [len(channels)], [self._description], self._kv_cache)[-1]
        self._num_cached = len(self._context)

        logits = logits.cpu().masked_fill(~allowed, -torch.inf)
        if not self._temperature:
            return int(logits.argmax())
        probabilities = ((logits - logits.max()) / self._temperature).softmax(0)
        return int(torch.multinomial(probabilities, 1, generator=self._generator))


def _read_accompaniment(path: Path) -> Accompaniment:
    """Encode all tracks of a MIDI file as one accompaniment, or raise `JobError`."""
    try:
        score = read_midi(path.read_bytes(), Notes())
        if not score.tracks:
            raise Drop("no notes")
        notes = np.concatenate([track.notes for track in score.tracks])
        tokens = encode(np.empty(0, NOTE_DTYPE), notes, score.metres, score.tempo)[:-1]  # without END
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}.") from None
    except Drop as drop:
        detail = f": {drop.detail}" if drop.detail else ""
        raise JobError(f"{path}: {drop.reason}{detail}.") from None
    header, *bars = np.split(tokens, np.flatnonzero(tokens == FIRST_TOKEN[Event.BAR]))
    tempo_changes = [(int(to_ticks(time)), score.tempo * factor) for time, factor in score.tempo_changes]
    return Accompaniment(header.tolist(), [bar.tolist() for bar in bars], tempo_changes)


def _find_unused_path() -> Path:
    """Return the first `generated-N.mid` that does not exist in the working directory."""
    paths = (Path(f"generated-{number}.mid") for number in range(1, 10**9))
    return next(path for path in paths if not path.exists())
