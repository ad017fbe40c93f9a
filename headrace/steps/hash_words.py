"""The steps that hash the words of records, so that `select` can find near duplicates and contamination.

They pass a part's data on unchanged, and add a table to it: see `headrace.dedup.word_hashes`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.dedup import boilerplate, decontaminate, minhash
from headrace.dedup.word_hashes import WordHashes
from headrace.errors import Drop, Invalid, JobError
from headrace.plugin import Kind, Notes
from headrace.plugin.registry import PluginRef
from headrace.shards.accounting import NOT_CHOSEN
from headrace.shards.parts import RecordIndex
from headrace.steps.parse import Parse
from headrace.steps.runner import PartContext, Step
from headrace.store.hashing import fingerprint

_MIN_SPACES_IN_LONG_TEXT = 12  # 13 words, the length of the n-grams that decontamination compares


@dataclass(frozen=True)
class HashWords(Step):
    """The step that hashes each word of the text that `Kind.prose` returns for a parsed record."""

    name = "words"
    kind: PluginRef[Kind[Any, Any]]

    def settings(self) -> object:
        return self.kind.code

    def build(self, context: PartContext) -> str:
        kind = self.kind.plugin
        texts = [""] * len(context.record_index().lines)  # a dropped record has no words
        for item in context.items(kind.record_type):
            texts[item.record] = kind.prose(item.value, context.notes)
        context.word_hashes = WordHashes.from_texts(texts).save(context.store)
        return context.part.data


class HashExcludedWords(Parse):
    """The step that hashes the words of raw records, for a source with `role: exclude`.

    Such a source is never trained on, so its records need not have a layout that the kind accepts.
    """

    name = "exclude"

    def build(self, context: PartContext) -> str:
        kind = self.kind.plugin
        options = kind.Options.model_validate(self.options)
        pieces, lines, texts = [], [], []
        for piece, line, raw in self.read_records(context):
            if isinstance(raw, Invalid):
                cause = ": ".join(filter(None, (raw.reason, raw.detail)))
                origin = context.part.origins[piece].at(line)
                raise JobError(f"{origin}: {cause}. What cannot be read cannot be excluded, so correct it.")
            if isinstance(raw, Drop) and raw.reason == NOT_CHOSEN:
                continue
            pieces.append(piece)
            lines.append(line)
            texts.append("" if isinstance(raw, Drop) else _extract_text(kind, raw, options))
        identities = b"".join(fingerprint(text.encode()) for text in texts)
        context.new_record_index = RecordIndex(pieces, lines, identities, identities, bytes(len(lines)))
        context.word_hashes = WordHashes.from_texts(texts).save(context.store)
        return context.part.data


def _extract_text(kind: type[Kind[Any, Any]], raw: object, options: Any) -> str:
    """Return a raw record's `Kind.prose` and its other long strings, or all its strings if that is empty."""
    try:
        main_text = kind.prose(kind.parse(raw, options, Notes()), Notes())
    except Drop:
        main_text = ""
    other_texts = (
        text
        for text in kind.strings_in(raw)
        if not main_text or (text.count(" ") >= _MIN_SPACES_IN_LONG_TEXT and text not in main_text)
    )
    return "\n".join([main_text, *other_texts])


@dataclass(frozen=True)
class MarkBoilerplate(Step):
    """The step that marks the source's boilerplate in a part's word hashes, and adds MinHash signatures.

    It must run again on every part whenever the boilerplate changes. That is cheap, since it reads no text.
    """

    name = "boilerplate"
    hashing_key: object
    """Identifies the step that hashed the words, since the runner's cache key does not cover its output."""
    boilerplate_ngrams: bytes
    """The result of `boilerplate.find_common_ngrams`, as little-endian 64-bit integers."""
    needs_signatures: bool

    def settings(self) -> object:
        return self.hashing_key, self.boilerplate_ngrams, self.needs_signatures and minhash.ALGORITHM_VERSION

    def build(self, context: PartContext) -> str:
        word_hashes = WordHashes.load(context.store, context.part.word_hashes)
        is_content = boilerplate.mask_content(word_hashes, np.frombuffer(self.boilerplate_ngrams, "<u8"))
        columns = decontaminate.build_columns(word_hashes, is_content)
        if self.needs_signatures:
            columns["signature"] = minhash.compute_signatures(boilerplate.strip(word_hashes, is_content))
        context.word_hashes = word_hashes.save(context.store, **columns)
        return context.part.data
