"""Hashes what each record says, for `select` to find near duplicates and overlap by."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.dedup import boilerplate, decontaminate, minhash
from headrace.dedup.word_hashes import WordHashes
from headrace.errors import Drop, Invalid, JobError
from headrace.plugin import Kind, Notes
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import RecordIndex
from headrace.steps.parse import Parse
from headrace.steps.runner import PartContext, Step
from headrace.store.hashing import fingerprint


@dataclass(frozen=True)
class HashWords(Step):
    name = "words"
    kind: PluginRef[Kind[Any, Any]]

    def settings(self) -> object:
        return self.kind.code

    def build(self, context: PartContext) -> str:
        kind, texts = self.kind.plugin, [""] * len(context.record_index().lines)
        for item in context.items(kind.record_type):
            texts[item.record] = kind.prose(item.value, context.notes)
        context.word_hashes = WordHashes.of(texts).save(context.store)
        return context.part.data


class HashExcludedWords(Parse):
    """Such data is never trained on, so it need not have a layout that could be."""

    name = "exclude"

    def build(self, context: PartContext) -> str:
        kind = self.kind.plugin
        options = kind.Options.model_validate(self.options)
        pieces, lines, texts = [], [], []
        for piece, line, raw in self.read(context):
            if isinstance(raw, Invalid):
                cause = ": ".join(filter(None, (raw.reason, raw.detail)))
                origin = context.part.origins[piece].at(line)
                raise JobError(f"{origin}: {cause}. What cannot be read cannot be excluded, so correct it.")
            pieces.append(piece)
            lines.append(line)
            texts.append("" if isinstance(raw, Drop) else _all_prose(kind, raw, options))
        keys = b"".join(fingerprint(text.encode()) for text in texts)
        context.new_record_index = RecordIndex(pieces, lines, keys, keys, bytes(len(lines)))
        context.word_hashes = WordHashes.of(texts).save(context.store)
        return context.part.data


def _all_prose(kind: type[Kind[Any, Any]], raw: object, options: Any) -> str:
    """The record's prose, if the kind can read it, and any other long text in it."""
    try:
        said = kind.prose(kind.parse(raw, options, Notes()), Notes())
    except Drop:
        said = ""
    others = (
        text for text in kind.strings_in(raw) if not said or (text.count(" ") > 11 and text not in said)
    )
    return "\n".join([said, *others])


@dataclass(frozen=True)
class MarkBoilerplate(Step):
    """Marks the source's boilerplate in a part's words. It reads no text, so it is cheap to do again."""

    name = "boilerplate"
    before: object
    common: bytes
    signed: bool

    def settings(self) -> object:
        return self.before, self.common, self.signed and minhash.ALGORITHM

    def build(self, context: PartContext) -> str:
        prose = WordHashes.load(context.store, context.part.word_hashes)
        own = boilerplate.own_words(prose, np.frombuffer(self.common, "<u8"))
        signed = {"signature": minhash.signatures(boilerplate.only(prose, own))} if self.signed else {}
        context.word_hashes = prose.save(context.store, **decontaminate.columns(prose, own), **signed)
        return context.part.data
