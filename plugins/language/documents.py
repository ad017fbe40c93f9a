"""Plain text: every token after the first is trained, and a long document is split."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from headrace.errors import JobError
from headrace.plugin import Drop, Notes
from headrace.plugins.fields import text_of
from headrace.plugins.language.sequences import Sequences, ranges
from headrace.tokenizer.encoder import Encoded
from headrace.tokenizer.vocabulary import Vocabulary

TEXT_KEYS = ("text", "content")


class Document(Struct, tag=True, array_like=True, gc=False):
    text: str


def parse_document(record: Mapping[str, Any]) -> Document:
    key = next((key for key in TEXT_KEYS if record.get(key) is not None), TEXT_KEYS[0])
    text = text_of(record.get(key), f"`{key}`")
    if not text or text.isspace():
        raise Drop("empty text")
    return Document(text)


def frame(
    encoded: Encoded, samples: list[int], vocabulary: Vocabulary, seq_len: int, notes: Notes
) -> Sequences:
    """Adds BOS and EOS. Pieces overlap by one token, so each target is trained once and has a context."""
    if vocabulary.eos is None:
        raise JobError("model: its tokenizer has no EOS token, so the end of a document cannot be marked.")
    inner = np.diff(encoded.offsets)
    sizes = inner + len(vocabulary.prefix) + 1
    firsts = np.cumsum(sizes) - sizes
    ids = np.full(int(sizes.sum()), vocabulary.eos, np.uint32)
    for place, token in enumerate(vocabulary.prefix):
        ids[firsts + place] = token
    ids[ranges(firsts + len(vocabulary.prefix), inner)] = encoded.ids

    counts = np.maximum(-(-(sizes - 1) // (seq_len - 1)), 1)
    notes["documents split to fit seq_len"] += int((counts > 1).sum())
    within = ranges(np.zeros_like(counts), counts) * (seq_len - 1)
    lengths = np.minimum(np.repeat(sizes, counts) - within, seq_len)
    places = ranges(np.repeat(firsts, counts) + within, lengths)
    weights = np.ones(len(places), np.uint8)
    weights[np.cumsum(lengths) - lengths] = 0
    return Sequences(ids[places], weights, lengths, np.repeat(np.array(samples, np.int64), counts))
