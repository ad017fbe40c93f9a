"""The `chat` kind: parses, renders and tokenizes conversations for supervised fine-tuning."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from headrace.errors import JobError
from headrace.plugin import Drop, Guess, Invalid, Notes, Peek, Tokenized
from headrace.plugin.examples import Example, Exchange
from headrace.plugin.kind import Dialogue
from headrace.plugins.chat import batches, layouts, repeats
from headrace.plugins.chat.conversation import (
    AnyConversation,
    Conversation,
    ConversationWithPrefixes,
    ConversationWithRationale,
)
from headrace.plugins.chat.dialogue import to_dialogue
from headrace.plugins.chat.examples import ReplyingKind
from headrace.plugins.chat.masks import MaskedText
from headrace.plugins.chat.options import apply_options
from headrace.plugins.chat.recognition import PROMPT_KEYS, REPLY_KEYS, complete_guess, guess_label_fields
from headrace.plugins.chat.settings import RenderingOptions
from headrace.plugins.chat.truncation import REPLIES_TRIMMED, locate_replies, truncate
from headrace.plugins.chat.validation import validate
from headrace.plugins.chat.vendors import opentelemetry
from headrace.plugins.fields import RawRecord, read_group
from headrace.plugins.guessing import guess_fields, try_parse
from headrace.plugins.language.documents import Document, documents_to_sequences
from headrace.plugins.language.sequences import Sequences
from headrace.plugins.sources.files import BATCH_MARK
from headrace.shards import Shard
from headrace.shards.parts import Listing
from headrace.steps.stage import Stage

_MIN_MESSAGES_TO_MEASURE = 100
"""A shorter conversation is rendered whole, without a look at how much of it can fit."""


class ChatOptions(RenderingOptions):
    """The keys that each chat source may set."""

    field_names = layouts.FIELDS

    only_last: bool = False
    """Whether to train only on the last reply of each conversation. `augment: [turn_prefixes]` then adds a
    shorter conversation for each earlier reply."""


class RenderedChat(msgspec.Struct, tag="Rendered", array_like=True, gc=False):
    """The sample of one conversation. It has several sequences if the template rewrites history."""

    sequences: list[MaskedText]


class Chat(ReplyingKind[Conversation | Document, RenderedChat | Document]):
    """Conversations, with tools, reasoning and images. Trains on what the assistant would generate.

    A source may also hold plain documents, which are trained as in the `text` kind.
    """

    Options = ChatOptions
    record_type = AnyConversation | Document
    sample_type = RenderedChat | Document

    @classmethod
    def parse(cls, raw: object, options: ChatOptions, notes: Notes) -> Conversation | Document:
        if type(raw) is list and raw and isinstance(raw[0], dict):  # a line that is only the messages
            raw = {"messages": raw}
        with RawRecord(raw, options.fields, notes) as raw_record:
            record = layouts.parse_record(raw_record, notes)
        if isinstance(record, Conversation):
            record.only_last |= options.only_last
            apply_options(record, options, notes)
            validate(record, notes)
            if len(record.messages) > 3:
                notes[repeats.WITH_SEQUELS] += repeats.has_earlier_reply(record)
        return record

    @classmethod
    def check_rewritten(cls, record: Conversation | Document, notes: Notes) -> None:
        if isinstance(record, Conversation):
            validate(record, notes)
        else:
            super().check_rewritten(record, notes)

    @classmethod
    def unbundle(cls, raw: object) -> Sequence[object] | None:
        if type(raw) is dict and not opentelemetry.BUNDLE_KEYS.isdisjoint(raw):
            return opentelemetry.unbundle(raw)
        return None

    @classmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        stages = []
        if BATCH_MARK in listing.marks:
            stages.append(Stage("batches", "parse", batches.join_batches))
        if any(map(repeats.has_sequels, listing.parts)):
            stages.append(Stage("repeats", "augment", repeats.train_replies_once))
        return stages + super().stages(settings, options, listing)

    @classmethod
    def dialogue(cls, record: Conversation | Document) -> Dialogue | None:
        return to_dialogue(record.messages, record.tools) if isinstance(record, Conversation) else None

    @classmethod
    def named_group(cls, raw: object, options: ChatOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Try the records as they are, then as a prompt and a completion, and then as a text and a label."""
        if any(map(batches.is_batch_line, peek.records[:1])):  # only half of each record is in this file
            peek = replace(peek, records=[{"prompt": "?", "completion": "?"}])
            return cls.build_guess(2, peek, try_parse(cls, peek), {})
        labelled = guess_label_fields(peek)
        for fields in ({}, guess_fields(peek, prompt=PROMPT_KEYS, completion=REPLY_KEYS), labelled):
            records = try_parse(cls, peek, fields=fields)
            if guess := cls.build_guess(2, peek, records, fields):
                conversations = [record for record in records if isinstance(record, Conversation)]
                return complete_guess(guess, conversations, labelled if fields is labelled else None)
        return None

    @classmethod
    def conversations(cls, record: Conversation | Document) -> Sequence[Conversation]:
        return [record] if isinstance(record, Conversation) else []

    @classmethod
    def prose(cls, record: Conversation | Document, notes: Notes) -> str:
        return record.text if isinstance(record, Document) else super().prose(record, notes)

    def convert(self, record: Conversation | Document, notes: Notes) -> list[RenderedChat | Document]:
        if isinstance(record, Document):
            return [self.escape_document(record, notes)]
        if not (record.messages and record.messages[-1].is_trained) and not record.reply_indices():
            raise Invalid("nothing to train on", "an augmenter left no reply")
        if type(record) is Conversation and len(record.messages) <= _MIN_MESSAGES_TO_MEASURE:
            return [RenderedChat(self.render(record, notes))]  # the usual case, with nothing to expand
        return [RenderedChat(self.render(each, notes)) for each in self._expand(record, notes)]

    def _expand(self, record: Conversation, notes: Notes) -> Iterator[Conversation]:
        """Yield the conversations that a record stands for, without the replies that are far past `seq_len`.

        Rendering those could take quadratic time, and all of them would be trimmed. The first one stays, so
        that truncation treats the record as too long.
        """
        if isinstance(record, ConversationWithRationale) and not self._shows_reasoning(record):
            notes["records whose own reasoning the chat template cannot show, trained without it"] += 1
            record = structs.replace(
                record, messages=[structs.replace(each, reasoning="") for each in record.messages]
            )
        messages = record.messages
        end = (
            self._find_overlong_reply(record) + 1
            if len(messages) > _MIN_MESSAGES_TO_MEASURE
            else len(messages)
        )
        lost = sum(message.is_trained for message in messages[end:])
        if isinstance(record, ConversationWithPrefixes):
            notes["samples left out of kept records: too long"] += lost
            yield from structs.replace(record, messages=messages[:end]).iter_prefixes()
        elif lost and not record.only_last:
            notes[REPLIES_TRIMMED] += lost * (self.options.overlong == "trim")
            yield structs.replace(record, messages=messages[:end])
        else:
            yield record

    def _shows_reasoning(self, record: Conversation) -> bool:
        return self.find_masker(has_tools=bool(record.tools)).finder.template.shows_reasoning

    def _find_overlong_reply(self, record: Conversation) -> int:
        """Return the index of a reply whose prompt exceeds `seq_len`, as all later ones do, or else the last.

        A template may drop reasoning once the user speaks again, which can make a later prompt shorter. So
        only replies are tried that follow a user's message, or that none follows. Their distance doubles.
        """
        messages = record.messages
        last_user = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)
        min_index = _MIN_MESSAGES_TO_MEASURE // 2
        for index, message in enumerate(messages):
            if (
                index >= min_index
                and message.is_trained
                and (messages[index - 1].role == "user" or index > last_user)
            ):
                min_index = 2 * index
                context = [structs.replace(each, weight=0.0) for each in messages[:index]]
                (prompt,) = self.render(Conversation(context, record.tools), Notes())
                if len(self.encode([prompt.text], exact=True).ids) > self.capacity:
                    return index
        return len(messages) - 1

    def make_examples(
        self, record_id: str, record: Conversation | Document, raw: object
    ) -> Iterator[Example]:
        if isinstance(record, Conversation):
            values = layouts.collect_scorer_values(raw, self.options.fields)
            for conversation in self._expand(record, Notes()):
                yield from self.iter_examples(record_id, conversation, values)

    def read_exchange(self, shard: Shard, index: int) -> Exchange | None:
        ids, trained = shard.tokens("input_ids", index), np.flatnonzero(shard.tokens("loss_weights", index))
        if not len(trained):
            return None
        start = trained[np.flatnonzero(np.diff(trained, prepend=-2) > 1)[-1]]
        if start <= 1:  # a document is trained from its second token
            return None
        return Exchange(ids[:start], ids[start : trained[-1] + 1], shard.strings("images", index))

    def tokenize(self, samples: list[RenderedChat | Document], notes: Notes, *, exact: bool) -> Tokenized:
        """Tokenize conversations and documents separately, and merge their rows in the order of `samples`."""
        groups: list[Sequences] = []
        drops: dict[int, Drop | JobError] = {}
        is_suspect = False
        chats = [
            (index, sequence)
            for index, sample in enumerate(samples)
            if isinstance(sample, RenderedChat)
            for sequence in sample.sequences
        ]
        if chats:
            sample_indices = np.array([index for index, _ in chats], np.int64)
            masked = [sequence for _, sequence in chats]
            encoded = self.encode([sequence.text for sequence in masked], exact=exact)
            marked = locate_replies(self.encoder, encoded, masked)
            fitted = truncate(marked, sample_indices, self.capacity, self.options.overlong, notes)
            groups.append(fitted.sequences)
            drops = fitted.drops
            is_suspect = encoded.has_mismatch
        documents = {
            index: sample.text for index, sample in enumerate(samples) if isinstance(sample, Document)
        }
        if documents or not chats:  # merging needs at least one group, even an empty one
            encoded = self.encode(list(documents.values()), exact=exact)
            groups.append(
                documents_to_sequences(
                    encoded, list(documents), self.encoder.vocabulary, self.capacity, notes
                )
            )
            is_suspect |= encoded.has_mismatch
        return Sequences.merge(groups).to_tokenized(drops, is_suspect)
