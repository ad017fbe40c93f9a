"""The music kind."""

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
from headrace.plugins.fields import as_record, check_found
from headrace.plugins.guessing import parsed
from headrace.plugins.music import augmenters, encoding, layouts, rows, vocabulary
from headrace.plugins.music.midi import require_symusic
from headrace.plugins.music.records import Example, notes_of
from headrace.plugins.music.rows import Encoded
from headrace.plugins.music.settings import MODEL_TYPE, MusicOptions, MusicSettings
from headrace.plugins.music.showing import Viewer
from headrace.plugins.music.source import MIDI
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

_SMALL_MODEL = "google-t5/t5-small"


class Music(Kind[Example, Encoded]):
    """MIDI notes with an accompaniment and a description. Trains a decoder that writes MIDI."""

    Settings = MusicSettings
    Options = MusicOptions
    record_type = Example
    sample_type = Encoded
    objective = "next_event"
    batch_keys = frozenset({"channels"})
    source = "midi"

    @classmethod
    def resolve(cls, job: JobInfo, settings: MusicSettings, store: Store) -> dict[str, Any]:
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
        return (
            raw
            if isinstance(raw, Example)
            else layouts.parse_record(as_record(raw, options.fields, notes), notes)
        )

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        if MIDI in peek.marks:
            remark = (
                "Each file's first track is learnt, and the others accompany it. `example_tracks` chooses."
            )
            return Guess(4, _SMALL_MODEL, remark=remark)
        return Guess(4, _SMALL_MODEL) if parsed(cls, peek) else None

    @classmethod
    def identity(cls, record: Example) -> bytes:
        return msgspec.msgpack.encode(msgspec.structs.replace(record, id="", piece=""))

    @classmethod
    def split_key(cls, record: Example) -> bytes:
        return record.piece.encode()

    @classmethod
    def select(cls, settings: MusicSettings, parts: Iterable[Candidates]) -> Iterator[Candidates]:
        for part in parts:  # such rows stay in the shard, which thus holds each piece whole
            part.drop_rows(
                dict.fromkeys(np.flatnonzero(part.targets == 0).tolist(), Drop("only accompaniment"))
            )
            yield part

    @classmethod
    def check(cls, options: MusicOptions, account: Account) -> None:
        check_found(options.fields, account)

    def convert(self, record: Example, notes: Notes) -> list[Encoded]:
        record = augmenters.joined(record)
        example, accompaniment = notes_of(record.example.notes), notes_of(record.accompaniments[0].notes)
        notes["examples without a description"] += not record.descriptions[0]
        notes["examples without an accompaniment"] += not len(accompaniment)
        if not len(example):
            raise Drop("no notes", f"{record.id}: an augmenter left none")
        try:
            tokens = encoding.encode(example, accompaniment, record.metres, record.tempo)
        except Drop as why:
            raise Drop(why.reason, f"{record.id}: {why.detail}") from None
        return [Encoded(record.id, record.descriptions[0], tokens.astype("<u2").tobytes())]

    def tokenize(self, samples: list[Encoded], notes: Notes, *, exact: bool) -> Tokenized:
        return rows.tokenize(
            samples, self.capacity, self.options, partial(self._description_ids, notes), notes
        )

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.language.collate import Collate  # pool workers do without torch
        from headrace.plugins.music.collate import collate

        check_format("The manifest's music vocabulary", self.recipe["events"], vocabulary.VERSION)
        return partial(
            collate, packed=Collate(self.store, self.capacity, vocabulary.FIRST[vocabulary.Event.PAD])
        )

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

    def _description_ids(self, notes: Notes, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        """With the text encoder's own special tokens, and never empty."""
        encoder = load_encoder(self.store, self.recipe["vocabulary"])
        prefix, suffix, encoded = (
            encoder.vocabulary.prefix,
            encoder.vocabulary.suffix,
            encoder.encode(texts, fast=False),
        )
        room = self.recipe["description_len"] - len(prefix) - len(suffix)
        notes["descriptions cut to description_len"] += int((np.diff(encoded.offsets) > room).sum())
        each = ([*prefix, *encoded.of(number)[:room].tolist(), *suffix] for number in range(len(texts)))
        return [np.array(ids or [encoder.vocabulary.pad], np.uint32) for ids in each]
