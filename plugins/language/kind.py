"""The base of kinds whose samples are packed token sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace import plugin
from headrace.errors import JobError
from headrace.models import Model
from headrace.plans.batch import Collator
from headrace.plugin import Generation, Invalid, Kind, Notes, View
from headrace.plugins.fields import check_found, plain_key, with_plain_keys
from headrace.plugins.language.documents import Document
from headrace.tokenizer.encoder import Encoded, Encoder, load_encoder
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import ESCAPE, Escaper, load_vocabulary

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry
    from headrace.plans.plan import Row
    from headrace.plugin.job_info import JobInfo
    from headrace.shards.accounting import Account
    from headrace.store import Store

RecordT = TypeVar("RecordT")
SampleT = TypeVar("SampleT")

DEFAULT_SEQ_LEN = 2048

# The keys and roles of a raw record that hold nothing that a user or the assistant said.
_NOT_PROSE = {"role", "from", "system", "system_prompt", "developer", "tool", "observation"}
_NOT_PROSE |= {"tools", "available_tools", "functions"}


class LanguageSettings(plugin.Settings):
    fast_tokenizer: bool = True
    """false always uses `tokenizers`. See [Tokenizing](data/chat.md#tokenizing)."""


class LanguageKind(Kind[RecordT, SampleT]):
    Settings: ClassVar[type[LanguageSettings]] = LanguageSettings
    objective = "next_token"
    batch_keys = frozenset({"labels"})
    has_prose = True

    chats: ClassVar[bool] = False
    """Whether a prompt is a user's message, and not the start of a text."""

    @classmethod
    def resolve(cls, job: JobInfo, settings: Any, store: Store) -> dict[str, Any]:
        tokenizer = resolve_tokenizer(job.base_model, store, fast=settings.fast_tokenizer)
        context = load_vocabulary(store, tokenizer.vocabulary).context
        if job.seq_len and context and job.seq_len > context:
            raise JobError(
                f"seq_len: {job.seq_len} is more than the {context} positions that {job.model} has."
            )
        seq_len = job.seq_len or min(DEFAULT_SEQ_LEN, context or DEFAULT_SEQ_LEN)
        return {"vocabulary": tokenizer.vocabulary, "fast": tokenizer.fast, "seq_len": seq_len}

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        check_found(options.fields, account)

    @classmethod
    def strings_in(cls, raw: object) -> Iterator[str]:
        if isinstance(raw, dict):
            record = with_plain_keys(raw)
            spoken = plain_key(str(record.get("role") or record.get("from"))) not in _NOT_PROSE
            raw = [value for key, value in record.items() if spoken and key not in _NOT_PROSE]
        return super().strings_in(raw)

    @property
    def capacity(self) -> int:
        return int(self.recipe["seq_len"])

    @cached_property
    def encoder(self) -> Encoder:
        return load_encoder(self.store, self.recipe["vocabulary"])

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self.encoder.vocabulary)

    def needs_escaping(self, data: str, notes: Notes) -> bool:
        """`data` holds every string of one record."""
        if ESCAPE in data:
            raise Invalid("reserved characters", f"the text holds the noncharacters {ESCAPE!a}")
        found = self.escaper.search(data) is not None
        if found:
            notes["records that spell a special token, encoded as ordinary text"] += 1
        return found

    def escaped(self, document: Document, notes: Notes) -> Document:
        return (
            Document(self.escaper(document.text)) if self.needs_escaping(document.text, notes) else document
        )

    def encode(self, texts: Sequence[str], *, exact: bool) -> Encoded:
        return self.encoder.encode(texts, fast=bool(self.recipe["fast"]) and not exact)

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.language.collate import Collate  # pool workers do without torch

        return Collate(self.store, self.capacity, self.encoder.vocabulary.pad)

    def show(self, source: SourceEntry, row: Row) -> View:
        ((shard, index),) = row.samples
        ids, trained = shard.tokens("input_ids", index).tolist(), self.trained(row)
        bounds = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
        segments = [(self.encoder.decode(ids[a:b]), bool(trained[a])) for a, b in pairwise(bounds)]
        fields = {"input_ids": ids, "trained": [text for text, on in segments if on]}
        if images := shard.strings("images", index):
            fields["images"] = [str(self.store.file(name)) for name in images]
        return View(segments, fields)

    @classmethod
    def generates(cls, model: Model) -> bool:
        causal = any(
            name.endswith(("ForCausalLM", "LMHeadModel")) for name in model.config.get("architectures") or []
        )
        return (causal or "vision_config" in model.config) and not (model.folder / "modules.json").exists()

    @classmethod
    def generate(cls, wanted: Generation) -> dict[str, Any]:
        from headrace.plugins.language.answering import answer

        return answer(wanted, chat=cls.chats)

    def trained(self, row: Row) -> NDArray[np.bool_]:
        """Which tokens of a row's one sample are."""
        ((shard, index),) = row.samples
        return shard.tokens("loss_weights", index).astype(bool)
