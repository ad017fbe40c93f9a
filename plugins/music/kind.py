"""The music kind, which connects the modules of this package to the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.models import Model
from headrace.plans.batch import Collator
from headrace.plugin import Drop, Generation, Guess, Kind, Notes, Peek, Tokenized, View
from headrace.plugins.fields import RawRecord, check_fields_present, read_group
from headrace.plugins.guessing import try_parse
from headrace.plugins.music import encoding, tokenization, vocabulary
from headrace.plugins.music.augmenters import merge_context
from headrace.plugins.music.json_records import parse_json_record
from headrace.plugins.music.midi import require_symusic
from headrace.plugins.music.records import Example, unpack_notes
from headrace.plugins.music.settings import MODEL_TYPE, MusicOptions, MusicSettings
from headrace.plugins.music.source import MIDI_FORMAT
from headrace.plugins.music.tokenization import EncodedExample
from headrace.plugins.music.viewer import Viewer
from headrace.shards.accounting import WITHOUT_KEYS
from headrace.store.versions import check_format
from headrace.tokenizer.encoder import load_encoder
from headrace.tokenizer.resolve import resolve_tokenizer

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry
    from headrace.plans.plan import Row
    from headrace.plugin.job_info import JobInfo
    from headrace.shards.accounting import Account
    from headrace.shards.candidates import Candidates
    from headrace.store import Store

DEFAULT_SEQ_LEN = 1024

_SUGGESTED_TEXT_ENCODER = "google-t5/t5-small"


class Music(Kind[Example, EncodedExample]):
    """MIDI notes with an accompaniment and a description. Trains a decoder that writes MIDI.

    The job's model is a text encoder, or a music model from an earlier run. Its tokenizer is used only for
    the descriptions: the notes have the fixed vocabulary in `vocabulary`.
    """

    Settings = MusicSettings
    Options = MusicOptions
    record_type = Example
    sample_type = EncodedExample
    objective = "next_event"
    batch_keys = frozenset({"channels"})
    source = "midi"

    @classmethod
    def resolve(cls, job: JobInfo, settings: MusicSettings, store: Store) -> dict[str, Any]:
        """Return the recipe. `events` is the event vocabulary's version, and `vocabulary` the tokenizer."""
        require_symusic()
        if job.training.lora:
            raise JobError("train.lora: the decoder of music is small and trained whole. Remove `lora`.")
        return {
            "events": vocabulary.VERSION,
            "vocabulary": resolve_tokenizer(job.base_model, store, fast=False).vocabulary,
            "seq_len": job.seq_len or DEFAULT_SEQ_LEN,
            "description_len": settings.description_len,
        }

    @property
    def capacity(self) -> int:
        return int(self.recipe["seq_len"])

    @classmethod
    def parse(cls, raw: object, options: MusicOptions, notes: Notes) -> Example:
        if isinstance(raw, Example):  # the `midi` source has parsed a MIDI file already
            notes[WITHOUT_KEYS] += bool(options.fields)
            return raw
        with RawRecord(raw, options.fields, notes) as record:
            return parse_json_record(record, notes)

    @classmethod
    def named_group(cls, raw: object, options: MusicOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        if MIDI_FORMAT in peek.marks:
            remark = (
                "Each file's first track is learnt, and the others accompany it. `example_tracks` chooses."
            )
            return Guess(4, _SUGGESTED_TEXT_ENCODER, remark=remark)
        return Guess(4, _SUGGESTED_TEXT_ENCODER) if try_parse(cls, peek) else None

    @classmethod
    def identity(cls, record: Example) -> bytes:
        """Return the record's content, so that copies under another `id` or `piece` are duplicates."""
        content = msgspec.structs.astuple(msgspec.structs.replace(record, id="", piece=""))
        # Without later tempos it is the identity that release 0.1.0 gave, by which a model has seen it.
        return msgspec.msgpack.encode(content if record.tempo_changes else content[:-1])

    @classmethod
    def split_key(cls, record: Example) -> bytes:
        return record.piece.encode()

    @classmethod
    def select(cls, settings: MusicSettings, parts: Iterable[Candidates]) -> Iterator[Candidates]:
        """Drop the rows that have no trained token.

        Dropping them here and not in `tokenize` leaves them in the shard, from which `Viewer` decodes an
        example's rows in order.
        """
        for part in parts:
            untrained_rows = np.flatnonzero(part.targets == 0).tolist()
            part.drop_rows(dict.fromkeys(untrained_rows, Drop("only accompaniment")))
            yield part

    @classmethod
    def check(cls, options: MusicOptions, account: Account) -> None:
        check_fields_present(options.fields, account)

    def convert(self, record: Example, notes: Notes) -> list[EncodedExample]:
        """Encode the record as one sequence of event tokens, with one description."""
        record = merge_context(record)
        example = unpack_notes(record.example.notes)
        accompaniment = unpack_notes(record.accompaniments[0].notes)
        notes["examples without a description"] += not record.descriptions[0]
        notes["examples without an accompaniment"] += not len(accompaniment)
        if not len(example):
            raise Drop("no notes", f"{record.id}: an augmenter left none")
        try:
            tokens = encoding.encode(
                example, accompaniment, record.metres, record.tempo, record.tempo_changes
            )
        except Drop as drop:
            raise Drop(drop.reason, f"{record.id}: {drop.detail}") from None
        notes["examples with a later tempo that is rounded to 20 or 320 bpm"] += not all(
            encoding.is_tempo_in_range(record.tempo * factor) for _, factor in record.tempo_changes
        )
        return [EncodedExample(record.id, record.descriptions[0], tokens.astype("<u2").tobytes())]

    def tokenize(self, samples: list[EncodedExample], notes: Notes, *, exact: bool) -> Tokenized:
        tokenize_descriptions = partial(self._tokenize_descriptions, notes)
        return tokenization.tokenize(samples, self.capacity, self.options, tokenize_descriptions, notes)

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.language.collate import PackedCollator  # pool workers must not import torch
        from headrace.plugins.music.collate import collate

        check_format("The manifest's music vocabulary", self.recipe["events"], vocabulary.VERSION)
        pad_id = vocabulary.FIRST_TOKEN[vocabulary.Event.PAD]
        return partial(collate, collate_tokens=PackedCollator(self.store, self.capacity, pad_id))

    def show(self, source: SourceEntry, row: Row) -> View:
        return self._viewer.view(*row.samples[0])

    @classmethod
    def generates(cls, model: Model) -> bool:
        return model.config.get("model_type") == MODEL_TYPE

    @classmethod
    def generate(cls, wanted: Generation) -> dict[str, Any]:
        require_symusic()
        from headrace.plugins.music.generation import generate

        return generate(wanted)

    @cached_property
    def _viewer(self) -> Viewer:
        return Viewer()

    def _tokenize_descriptions(self, notes: Notes, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        """Return each text's ids with the text encoder's special tokens, truncated to `description_len`.

        A text with no ids at all gets one padding token, since cross-attention needs at least one key.
        """
        encoder = load_encoder(self.store, self.recipe["vocabulary"])
        prefix, suffix = encoder.vocabulary.prefix, encoder.vocabulary.suffix
        encoded = encoder.encode(texts, fast=False)
        max_text_tokens = self.recipe["description_len"] - len(prefix) - len(suffix)
        notes["descriptions cut to description_len"] += int(
            (np.diff(encoded.offsets) > max_text_tokens).sum()
        )
        sequences = (
            [*prefix, *encoded.ids_at(index)[:max_text_tokens].tolist(), *suffix]
            for index in range(len(texts))
        )
        return [np.array(ids or [encoder.vocabulary.pad], np.uint32) for ids in sequences]
