"""The `chat` kind: parses, renders and tokenizes conversations for supervised fine-tuning."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np
from pydantic import field_validator

from headrace.errors import JobError
from headrace.plugin import Drop, Guess, Invalid, Notes, Peek, Tokenized
from headrace.plugin.examples import Example
from headrace.plugin.kind import Dialogue
from headrace.plugins.chat import layouts
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.dialogue import to_dialogue
from headrace.plugins.chat.examples import ReplyingKind
from headrace.plugins.chat.masks import MaskedText
from headrace.plugins.chat.recognition import PROMPT_KEYS, REPLY_KEYS, complete_guess, guess_label_fields
from headrace.plugins.chat.rendering import apply_drop_options
from headrace.plugins.chat.settings import RenderingOptions
from headrace.plugins.chat.truncation import list_row_images, locate_replies, truncate
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import apply_fields, check_fields, read_group, require_object, to_snake_case
from headrace.plugins.guessing import guess_fields, try_parse
from headrace.plugins.language.documents import Document, documents_to_sequences
from headrace.plugins.language.sequences import Sequences


class ChatOptions(RenderingOptions):
    """The keys that each chat source may set."""

    only_last: bool = False
    """Whether to train only on the last reply of each conversation. `augment: [turn_prefixes]` then adds a
    shorter conversation for each earlier reply."""

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, layouts.FIELDS)


class RenderedChat(msgspec.Struct, tag="Rendered", array_like=True, gc=False):
    """The sample of one conversation. It has several sequences if the template rewrites history."""

    sequences: list[MaskedText]


class Chat(ReplyingKind[Conversation | Document, RenderedChat | Document]):
    """Conversations, with tools, reasoning and images. Trains on what the assistant would generate.

    A source may also hold plain documents, which are trained as in the `text` kind.
    """

    Options = ChatOptions
    record_type = Conversation | Document
    sample_type = RenderedChat | Document

    @classmethod
    def parse(cls, raw: object, options: ChatOptions, notes: Notes) -> Conversation | Document:
        record = layouts.parse_record(apply_fields(raw, options.fields, notes), options.fields, notes)
        if isinstance(record, Conversation):
            record.only_last |= options.only_last
            apply_drop_options(record, options, notes)
            validate(record, notes)
        return record

    @classmethod
    def dialogue(cls, record: Conversation | Document) -> Dialogue | None:
        return to_dialogue(record.messages, record.tools) if isinstance(record, Conversation) else None

    @classmethod
    def named_group(cls, raw: object, options: ChatOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Try the records as they are, then as a prompt and a completion, and then as a text and a label."""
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
        if not record.reply_indices():
            raise Invalid("nothing to train on", "an augmenter left no reply")
        return [RenderedChat(self.render(record, notes))]

    def make_examples(
        self, record_id: str, record: Conversation | Document, raw: object
    ) -> Iterator[Example]:
        """Give a scorer the raw record's keys, both as they are written and as `fields` names them."""
        if isinstance(record, Conversation):
            values = require_object(raw) | apply_fields(raw, self.options.fields, Notes())
            small_values = {
                key: values[key] for key in values if to_snake_case(key) not in layouts.BULKY_KEYS
            }
            yield from self.iter_examples(record_id, record, small_values)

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
            groups.append(replace(fitted.sequences, images=list_row_images(fitted, masked)))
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
