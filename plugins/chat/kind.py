"""The chat kind."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from pydantic import field_validator

from headrace.errors import JobError
from headrace.plugin import Drop, Guess, Invalid, Notes, Peek, Tokenized
from headrace.plugins.chat import layouts
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.fitting import fit, locate, with_images
from headrace.plugins.chat.masks import Masked
from headrace.plugins.chat.rendering import RenderingKind, leave_out
from headrace.plugins.chat.settings import RenderingOptions
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import as_record, check_fields
from headrace.plugins.guessing import likely_fields, parsed
from headrace.plugins.language.documents import Document, frame
from headrace.plugins.language.sequences import Sequences

_PROMPT_KEYS = (
    "prompt",
    "question",
    "instruction",
    "query",
    "problem",
    "input",
    "user",
    "human",
    "request",
    "q",
)
_REPLY_KEYS = ("completion", "answer", "response", "output", "reply", "solution", "assistant", "target", "a")


class ChatOptions(RenderingOptions):
    only_last: bool = False
    """Trains only the last reply. With it, `augment: [turn_prefixes]` adds a shorter conversation for each
    earlier reply."""

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, layouts.FIELDS)


class Rendered(msgspec.Struct, tag=True, array_like=True, gc=False):
    sequences: list[Masked]


class Chat(RenderingKind[Conversation | Document, Rendered | Document]):
    """Conversations, with tools, reasoning and images. What the assistant would generate is trained."""

    Options = ChatOptions
    record_type = Conversation | Document
    sample_type = Rendered | Document

    @classmethod
    def parse(cls, raw: object, options: ChatOptions, notes: Notes) -> Conversation | Document:
        record = layouts.parse_record(as_record(raw, options.fields, notes), options.fields, notes)
        if isinstance(record, Conversation):
            record.only_last |= options.only_last
            leave_out(record, options, notes)
            validate(record, notes)
        return record

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        for fields in ({}, likely_fields(peek, prompt=_PROMPT_KEYS, completion=_REPLY_KEYS)):
            if guess := cls.guess(2, peek, parsed(cls, peek, fields=fields), fields):
                return guess
        return None

    @classmethod
    def conversations(cls, record: Conversation | Document) -> Sequence[Conversation]:
        return [record] if isinstance(record, Conversation) else []

    @classmethod
    def prose(cls, record: Conversation | Document, notes: Notes) -> str:
        return record.text if isinstance(record, Document) else super().prose(record, notes)

    def convert(self, record: Conversation | Document, notes: Notes) -> list[Rendered | Document]:
        if isinstance(record, Document):
            return [self.escaped(record, notes)]
        if not record.replies():
            raise Invalid("nothing to train on", "an augmenter left no reply")
        return [Rendered(self.render(record, notes))]

    def tokenize(self, samples: list[Rendered | Document], notes: Notes, *, exact: bool) -> Tokenized:
        groups: list[Sequences] = []
        drops: dict[int, Drop | JobError] = {}
        suspect = False
        chats = [(n, each) for n, s in enumerate(samples) if isinstance(s, Rendered) for each in s.sequences]
        if chats:
            owners, masked = np.array([n for n, _ in chats], np.int64), [each for _, each in chats]
            encoded = self.encode([each.text for each in masked], exact=exact)
            marked = locate(self.encoder, encoded, masked)
            fitted = fit(marked, owners, self.capacity, self.options.overlong, notes)
            groups.append(replace(fitted.sequences, images=with_images(fitted, masked)))
            drops, suspect = fitted.drops, encoded.suspect
        documents = {n: sample.text for n, sample in enumerate(samples) if isinstance(sample, Document)}
        if documents or not chats:
            encoded = self.encode(list(documents.values()), exact=exact)
            groups.append(frame(encoded, list(documents), self.encoder.vocabulary, self.capacity, notes))
            suspect |= encoded.suspect
        return Sequences.merge(groups).tokenized(drops, suspect)
