"""Plain-text documents: their record type, and how their tokens become training sequences."""

import numpy as np
from msgspec import Struct

from headrace.errors import JobError
from headrace.plugin import Drop, Notes
from headrace.plugins.language.sequences import Sequences, concat_ranges
from headrace.plugins.raw import RawObject
from headrace.tokenizer.encoder import Encoded
from headrace.tokenizer.vocabulary import Vocabulary

TEXT_KEYS = ("text", "content")
"""The keys of a raw record that may hold its text, in order of preference."""


class Document(Struct, tag=True, array_like=True, gc=False):
    """A record that is one plain text, with no roles and no chat template.

    It is the record of `kind: text`. The chat and retrieval kinds also make one from a record that has only a
    text. A filter or augmenter that sets `record_type = Document` receives these:

        class Lowercase(Filter):
            record_type = Document

            def filter(self, record):
                return Document(record.text.lower())

    The text and chat kinds put the tokenizer's BOS, if it adds one, before the text and its EOS after it, and
    train every token but the first. A document that exceeds `seq_len` is split, so none of it is lost. Where
    the text spells a special token, that spelling is encoded as ordinary text.

    A document has no other fields, so the other keys of the raw record are not kept. Two documents are equal
    if their texts are.
    """

    text: str
    """The whole text. Parsing drops a record whose text is empty or only white space."""


def parse_document(record: RawObject) -> Document:
    """Return the document under the first of `TEXT_KEYS` that is not null. Raise `Drop` if it is blank."""
    key = record.find(TEXT_KEYS) or TEXT_KEYS[0]
    text = record.pop_text(key)
    if not text or text.isspace():
        raise Drop("empty text")
    return Document(text)


def documents_to_sequences(
    encoded: Encoded, samples: list[int], vocabulary: Vocabulary, seq_len: int, notes: Notes
) -> Sequences:
    """Add BOS and EOS to each encoded document, and split it into sequences of at most `seq_len` tokens.

    Consecutive sequences overlap by one token. So every token after the document's first is a target exactly
    once, and has a token before it. `samples` holds the sample index of each document.
    """
    if vocabulary.eos is None:
        raise JobError("model: its tokenizer has no EOS token, so the end of a document cannot be marked.")
    text_lengths = np.diff(encoded.offsets)
    document_lengths = text_lengths + len(vocabulary.prefix) + 1
    document_starts = np.cumsum(document_lengths) - document_lengths
    ids = np.full(int(document_lengths.sum()), vocabulary.eos, np.uint32)
    is_text = np.ones(len(ids), bool)
    is_text[document_starts + document_lengths - 1] = False
    for position, token in enumerate(vocabulary.prefix):
        ids[document_starts + position], is_text[document_starts + position] = token, False
    ids[is_text] = encoded.ids

    stride = seq_len - 1
    sequence_counts = np.maximum(-(-(document_lengths - 1) // stride), 1)  # rounded up
    notes["documents split to fit seq_len"] += int((sequence_counts > 1).sum())
    starts_in_document = concat_ranges(np.zeros_like(sequence_counts), sequence_counts) * stride
    lengths = np.minimum(np.repeat(document_lengths, sequence_counts) - starts_in_document, seq_len)
    if len(lengths) > len(document_lengths):
        ids = ids[concat_ranges(np.repeat(document_starts, sequence_counts) + starts_in_document, lengths)]
    weights = np.ones(len(ids), np.uint8)
    weights[np.cumsum(lengths) - lengths] = 0
    return Sequences(ids, weights, lengths, np.repeat(np.array(samples, np.int64), sequence_counts))
