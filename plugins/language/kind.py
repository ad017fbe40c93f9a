"""The base class of the kinds that train a language model, whose samples are token sequences."""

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
from headrace.plugins.fields import check_fields_present
from headrace.plugins.language.documents import Document
from headrace.shards.groups import GroupReader
from headrace.strings.keys import snake_case_keys, to_snake_case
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
_NON_DIALOGUE = {"role", "from", "system", "system_prompt", "developer", "tool", "observation"}
_NON_DIALOGUE |= {"tools", "available_tools", "functions"}


class LanguageSettings(plugin.Settings):
    """The job keys of every kind that trains a language model."""

    fast_tokenizer: bool = True
    """Whether to use the faster tokenizer where it gives the same ids. With false, the `tokenizers` library
    encodes everything. See [Tokenizing](data/chat.md#tokenizing)."""


class LanguageKind(Kind[RecordT, SampleT]):
    """A kind whose samples are token sequences with loss weights, packed into rows of `seq_len` tokens.

    It resolves the model's tokenizer, and collates, shows and generates. A subclass implements `parse`,
    `prose`, `convert` and `tokenize`, and makes its shard's rows with `Sequences`.
    """

    Settings: ClassVar[type[LanguageSettings]] = LanguageSettings
    objective = "next_token"
    batch_keys = frozenset({"labels"})
    has_prose = True

    @classmethod
    def resolve(cls, job: JobInfo, settings: Any, store: Store) -> dict[str, Any]:
        """Return the recipe: the stored vocabulary, whether to use the fast tokenizer, and `seq_len`."""
        tokenizer = resolve_tokenizer(job.base_model, store, fast=settings.fast_tokenizer)
        max_positions = load_vocabulary(store, tokenizer.vocabulary).context
        if job.seq_len and max_positions and job.seq_len > max_positions:
            raise JobError(
                f"seq_len: {job.seq_len} is more than the {max_positions} positions that {job.model} has."
            )
        seq_len = job.seq_len or min(DEFAULT_SEQ_LEN, max_positions or DEFAULT_SEQ_LEN)
        return {"vocabulary": tokenizer.vocabulary, "fast": tokenizer.fast, "seq_len": seq_len}

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        """Raise `JobError` if `fields` names a key that no record of the source has."""
        check_fields_present(options.fields, account)

    @classmethod
    def check_rewritten(cls, record: RecordT, notes: Notes) -> None:
        if isinstance(record, Document) and not record.text.strip():
            raise plugin.Drop("empty text")

    @classmethod
    def strings_in(cls, raw: object) -> Iterator[str]:
        """Yield the texts of a raw record, except its roles, system prompts, tools and tool results."""
        if isinstance(raw, dict):
            record = snake_case_keys(raw)
            role = to_snake_case(str(record.get("role") or record.get("from")))
            if role in _NON_DIALOGUE:
                return iter(())
            raw = [value for key, value in record.items() if key not in _NON_DIALOGUE]
        return super().strings_in(raw)

    @property
    def seq_len(self) -> int:
        """The most tokens in one sequence."""
        return int(self.recipe["seq_len"])

    @property
    def capacity(self) -> int:
        return self.seq_len

    @cached_property
    def encoder(self) -> Encoder:
        """The tokenizer that the recipe names."""
        return load_encoder(self.store, self.recipe["vocabulary"])

    @cached_property
    def escaper(self) -> Escaper:
        """The function that marks spellings of special tokens, so that they are encoded as ordinary text."""
        return Escaper(self.encoder.vocabulary)

    def needs_escaping(self, data: str, notes: Notes) -> bool:
        """Return whether a record spells a special token, and count it in `notes` if so.

        `data` is all strings of the record, joined. Raise `Invalid` if it holds the escape marker itself.
        """
        if ESCAPE in data:
            raise Invalid("reserved characters", f"the text holds the noncharacters {ESCAPE!a}")
        has_special_token = self.escaper.search(data) is not None
        if has_special_token:
            notes["records that spell a special token, encoded as ordinary text"] += 1
        return has_special_token

    def escape_document(self, document: Document, notes: Notes) -> Document:
        """Return the document with its spellings of special tokens escaped."""
        has_special_token = self.needs_escaping(document.text, notes)
        return Document(self.escaper(document.text)) if has_special_token else document

    def encode(self, texts: Sequence[str], *, exact: bool) -> Encoded:
        """Tokenize texts without adding special tokens. With `exact`, the fast tokenizer is not used."""
        return self.encoder.encode(texts, fast=bool(self.recipe["fast"]) and not exact)

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.language.collate import PackedCollator  # pool workers must not import torch

        return PackedCollator(self.store, self.capacity, self.encoder.vocabulary.pad)

    def show(self, source: SourceEntry, row: Row) -> View:
        """Decode the one sample in `row`, as alternating spans of trained and untrained tokens."""
        ((shard, index),) = row.samples
        ids = shard.tokens("input_ids", index).tolist()
        segments = self.decode_segments(ids, self.loss_mask(row))
        fields = {"input_ids": ids, "trained": [text for text, is_trained in segments if is_trained]}
        if images := shard.strings("images", index):
            fields["images"] = [str(self.store.local_path(name)) for name in images]
        return View(segments, fields)

    def count_lengths(self, source: SourceEntry, column: str) -> NDArray[np.int64]:
        """Return the histogram of `Kind.lengths` from a column of the shards."""
        lengths = [
            GroupReader(self.store, group).column(column) for group in (*source.train, *source.held_out)
        ]
        return np.bincount(np.concatenate([np.empty(0, np.int64), *lengths]))

    def decode_segments(self, ids: list[int], mask: NDArray[np.bool_]) -> list[tuple[str, bool]]:
        """Return the text of each run of trained or of untrained tokens, with which of the two it is."""
        bounds = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(ids)]
        return [(self.encoder.decode(ids[start:end]), bool(mask[start])) for start, end in pairwise(bounds)]

    @classmethod
    def generates(cls, model: Model) -> bool:
        """Accept a causal or vision-language model, unless it is saved as a Sentence Transformers model."""
        architectures = model.config.get("architectures") or []
        is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
        return (is_causal or "vision_config" in model.config) and not (model.folder / "modules.json").exists()

    @classmethod
    def generate(cls, wanted: Generation) -> dict[str, Any]:
        from headrace.plugins.language.generate_command import continue_text  # imports torch

        return {"text": continue_text(wanted)}

    def loss_mask(self, row: Row) -> NDArray[np.bool_]:
        """Return whether each token of the one sample in `row` is trained, `[tokens]`."""
        ((shard, index),) = row.samples
        return shard.tokens("loss_weights", index).astype(bool)
