"""Encodes batches of texts with the fast `tokie` library, wherever it gives the same ids as `tokenizers`.

`tokenizers` is called the reference here. Agreement is checked by sampling: once on a fixed set of edge
cases, and then on a few texts of every batch.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import tokie
from numpy.typing import NDArray
from tokenizers import Tokenizer

from headrace.store import Store
from headrace.tokenizer.vocabulary import ESCAPE, Vocabulary, load_vocabulary

FAST_LIBRARY = "tokie"

_MAX_CHECKED_TEXTS = 8
_MAX_CHECKED_CHARS = 1500
_EDGE_CASES = [
    "",
    " ",
    "a\r\n\r\nb",
    "\r\n\r\n",
    "  two  spaces \t\ttabs\n\n\n and a trailing one ",
    "I'M sure he's 'S they'll DON'T",
    "1234567890 3.14159 1,000 2026-01-02 ²½ ٣٤",
    "caf\u00e9 cafe\u0301 \u212b \ufb01 \u0130 Straße",
    "日本語のテキスト、한국어 中文。 Привет مرحبا नमस्ते ไทย",
    "😀👨\u200d👩\u200d👧 \u00a0\u2028\u3000\u200b\ufeff\ufffd",
    "\x00\x01\x1b[0m\x7f\x85",
    "def f(x):\n        return {'a': [x**2]}  # https://example.org/a_b?c=d\n",
    "x" * 300 + " " * 70 + "=" * 90,
]


@dataclass(frozen=True)
class Encoded:
    """The token ids of a batch of texts, without padding."""

    ids: NDArray[np.uint32]
    """The ids of all texts, concatenated. Shape `[tokens]`."""
    offsets: NDArray[np.int64]
    """Text i has `ids[offsets[i] : offsets[i + 1]]`. Shape `[texts + 1]`."""
    has_mismatch: bool = False
    """Whether the fast library failed or disagreed with the reference. `ids` are then the reference's."""

    def ids_at(self, index: int) -> NDArray[np.uint32]:
        """Return the ids of one text."""
        return self.ids[self.offsets[index] : self.offsets[index + 1]]


class Encoder:
    """Encodes and decodes with a stored tokenizer.

    No BOS, EOS or padding is added. A special token that `Escaper` has escaped is encoded as ordinary text.
    """

    def __init__(self, store: Store, vocabulary: Vocabulary) -> None:
        self._store = store
        self.vocabulary = vocabulary

    def encode(self, texts: Sequence[str], *, fast: bool) -> Encoded:
        """Encode the texts with the reference, or if `fast` is set, with the fast library and a spot check.

        If the check fails, the whole batch is encoded again with the reference. Texts that hold an escape
        always are, since only the reference can remove escapes.
        """
        if not fast:
            return _concatenate([self._encode_reference(text) for text in texts])
        escaped_indices = [index for index, text in enumerate(texts) if ESCAPE[0] in text]
        try:
            encoded = self._encode_fast(texts)
            is_correct = self._spot_check(texts, encoded)
        except BaseException as error:
            if not _is_library_error(error):
                raise
            is_correct = False
        if not is_correct:
            exact = self.encode(texts, fast=False)
            return Encoded(exact.ids, exact.offsets, has_mismatch=True)
        if escaped_indices:
            id_arrays = np.split(encoded.ids, encoded.offsets[1:-1])
            for index in escaped_indices:
                id_arrays[index] = self._encode_reference(texts[index])
            return _concatenate(id_arrays)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._reference.decode(ids, skip_special_tokens=False))

    def token_spans(
        self, texts: Sequence[str], encoded: Encoded, spans: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Map character spans to the spans of the tokens that overlap them.

        `spans` has shape `[spans, 3]`, with rows of (text index, start, end) in ascending order. The result
        has shape `[spans, 2]`, with rows of (start, end) that index `encoded.ids`.

        1. Convert the spans from characters to UTF-8 bytes.
        2. Sum the tokens' lengths in bytes, which gives every token's position without an offset mapping,
           and find the spans among these by binary search.
        3. Use the reference's offset mapping instead for a text whose tokens do not add up to its length,
           because it was normalised or escaped, or in which a span ends inside a token.
        """
        text_indices = spans[:, 0]
        bounds = spans[:, 1:].copy()
        byte_lengths = np.array([len(text) for text in texts], np.int64)
        first_spans = np.searchsorted(text_indices, np.arange(len(texts) + 1)).tolist()
        for index, text in enumerate(texts):
            if not text.isascii():
                text_bounds = bounds[first_spans[index] : first_spans[index + 1]]
                byte_offsets, byte_length = _to_byte_offsets(text, text_bounds.ravel().tolist())
                text_bounds.flat[:] = byte_offsets
                byte_lengths[index] = byte_length

        token_edges = np.zeros(len(encoded.ids) + 1, np.int64)
        np.cumsum(self._widths.take(encoded.ids), out=token_edges[1:])
        text_edges = token_edges[encoded.offsets]
        bounds += text_edges[text_indices, None]
        first = np.searchsorted(token_edges, bounds[:, 0], side="right") - 1
        end = np.minimum(np.searchsorted(token_edges, bounds[:, 1]), len(encoded.ids))
        token_spans = np.stack([first, end], axis=1)

        has_wrong_length = np.diff(text_edges) != byte_lengths
        needs_offsets = has_wrong_length[text_indices] | (token_edges[end] != bounds[:, 1])
        for index in np.unique(text_indices[needs_offsets]).tolist():
            rows = slice(first_spans[index], first_spans[index + 1])
            token_spans[rows] = encoded.offsets[index] + self._spans_by_offsets(texts[index], spans[rows, 1:])
        return token_spans

    def _spans_by_offsets(self, text: str, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """Map one text's character spans to token spans by its offset mapping. Both are `[spans, 2]`."""
        encoding = self._reference_for(text).encode(text, add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        first = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
        # An added token that absorbs the whitespace after it can reach into a span, but is not part of it.
        first += (offsets[first, 0] < spans[:, 0]) & np.isin(np.array(encoding.ids)[first], self._added_ids)
        return np.stack([first, np.searchsorted(offsets[:, 0], spans[:, 1])], axis=1)

    def _encode_fast(self, texts: Sequence[str]) -> Encoded:
        ids, lengths = self._fast.encode_batch_flat(list(texts), add_special_tokens=False)
        return Encoded(ids, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    def _spot_check(self, texts: Sequence[str], encoded: Encoded) -> bool:
        """Return whether the fast library agrees with the reference on a few evenly spaced texts.

        Half are taken from the texts that are not ASCII, since that is where libraries differ. Of a long
        text, only the middle is compared.
        """
        unescaped = [index for index, text in enumerate(texts) if ESCAPE[0] not in text]
        non_ascii = [index for index in unescaped if not texts[index].isascii()]
        checked_indices: set[int] = set()
        for pool in (unescaped, non_ascii):
            stride = max(math.ceil(len(pool) / (_MAX_CHECKED_TEXTS // 2)), 1)
            checked_indices.update(pool[::stride])
        for index in checked_indices:
            text = texts[index]
            ids = encoded.ids_at(index)
            if len(text) > _MAX_CHECKED_CHARS:
                start = (len(text) - _MAX_CHECKED_CHARS) // 2
                text = text[start : start + _MAX_CHECKED_CHARS]
                ids = self._encode_fast([text]).ids
            if not np.array_equal(ids, self._encode_reference(text)):
                return False
        return True

    def _encode_reference(self, text: str) -> NDArray[np.uint32]:
        encoding = self._reference_for(text).encode_batch_fast([text], add_special_tokens=False)[0]
        return np.array(encoding.ids, np.uint32)

    def _reference_for(self, text: str) -> Any:
        """Return the reference tokenizer, in the variant that removes escapes if the text has any."""
        return self._unescaping_reference if ESCAPE in text else self._reference

    @cached_property
    def _definition(self) -> bytes:
        return bytes(self._store.get(self.vocabulary.definition))

    @cached_property
    def _reference(self) -> Any:
        return Tokenizer.from_buffer(self._definition)

    @cached_property
    def _unescaping_reference(self) -> Any:
        """The reference, with a normaliser that removes escapes after special tokens have been matched."""
        definition = json.loads(self._definition)
        remove_escapes = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        normalizers = [remove_escapes, *filter(None, [definition["normalizer"]])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        reserved = set(self.vocabulary.reserved)
        for token in definition["added_tokens"]:
            # A token that is matched after normalising would be found again once its escape is gone.
            token["normalized"] &= token["content"] not in reserved
        return Tokenizer.from_str(json.dumps(definition))

    @cached_property
    def _fast(self) -> Any:
        self._store.get(self.vocabulary.definition)  # verifies the file
        return tokie.Tokenizer.from_json(str(self._store.local_path(self.vocabulary.definition, pin=True)))

    @cached_property
    def _widths(self) -> NDArray[np.uint16]:
        return np.frombuffer(self._store.get(self.vocabulary.widths), "<u2")

    @cached_property
    def _added_ids(self) -> NDArray[np.int64]:
        return np.array(list(self.vocabulary.added.values()), np.int64)


@lru_cache(maxsize=4)
def load_encoder(store: Store, vocabulary_digest: str) -> Encoder:
    """Return the encoder of a stored `Vocabulary`. It is cached, since loading a tokenizer is slow."""
    return Encoder(store, load_vocabulary(store, vocabulary_digest))


def fast_library_agrees(store: Store, vocabulary: Vocabulary) -> bool:
    """Return whether the fast library loads this tokenizer, and matches the reference on the edge cases."""
    encoder = Encoder(store, vocabulary)
    texts = _EDGE_CASES + [f"a{token}b {token} c\n{token}\n{token}{token}" for token in vocabulary.added]
    fast = encoder.encode(texts, fast=True)
    exact = encoder.encode(texts, fast=False)
    return not fast.has_mismatch and np.array_equal(fast.ids, exact.ids)


def _is_library_error(error: BaseException) -> bool:
    """Return whether an exception is a failure of the fast library, as opposed to an interrupt, say."""
    # Names are compared because a Rust panic arrives as a BaseException whose class cannot be imported.
    return type(error).__name__ in ("PanicException", "TokieError", "ValueError", "RuntimeError")


def _concatenate(id_arrays: Sequence[NDArray[np.uint32]]) -> Encoded:
    offsets = np.cumsum([0, *map(len, id_arrays)], dtype=np.int64)
    return Encoded(np.concatenate([np.empty(0, np.uint32), *id_arrays]), offsets)


def _to_byte_offsets(text: str, char_offsets: list[int]) -> tuple[list[int], int]:
    """Convert ascending character offsets to UTF-8 byte offsets. Also return the text's length in bytes."""
    total = previous = 0
    byte_offsets = []
    for offset in [*char_offsets, len(text)]:
        total += len(text[previous:offset].encode())
        byte_offsets.append(total)
        previous = offset
    return byte_offsets[:-1], total
