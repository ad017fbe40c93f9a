"""Encodes batches of texts with the fastest library that gives the ids of `tokenizers`."""

import json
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

_CHECKED_TEXTS = 8
_CHECKED_CHARACTERS = 1500
_AWKWARD = [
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
    ids: NDArray[np.uint32]
    """All texts' ids, joined."""
    offsets: NDArray[np.int64]
    """Text i has ids[offsets[i] : offsets[i + 1]]."""
    suspect: bool = False
    """The fast library disagreed with `tokenizers` on a sample of the texts."""

    def of(self, text: int) -> NDArray[np.uint32]:
        return self.ids[self.offsets[text] : self.offsets[text + 1]]


class Encoder:
    """Adds no tokens of its own, and encodes spellings that an `Escaper` marked as ordinary text."""

    def __init__(self, store: Store, vocabulary: Vocabulary) -> None:
        self._store = store
        self.vocabulary = vocabulary

    def encode(self, texts: Sequence[str], *, fast: bool) -> Encoded:
        if not fast:
            return _joined([self._reference_ids(text) for text in texts])
        escaped = [number for number, text in enumerate(texts) if ESCAPE[0] in text]
        try:
            encoded = self._encode_fast(texts)
            agrees = self._agrees(texts, encoded)
        except BaseException as error:
            if not _is_library_fault(error):
                raise
            agrees = False
        if not agrees:
            exact = self.encode(texts, fast=False)
            return Encoded(exact.ids, exact.offsets, suspect=True)
        if escaped:
            each = np.split(encoded.ids, encoded.offsets[1:-1])
            for number in escaped:
                each[number] = self._reference_ids(texts[number])
            return _joined(each)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._reference.decode(ids, skip_special_tokens=False))

    def token_spans(
        self, texts: Sequence[str], encoded: Encoded, spans: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Maps spans [n, (text, first character, end)] to the tokens that overlap them, [n, (first, end)].

        Token numbers count through `encoded.ids`. The tokens' widths place them without a loop. Where the
        widths do not add up to the text (it was normalised, or escaped), the reference's offsets do.
        """
        owners = spans[:, 0]
        bounds = spans[:, 1:].copy()
        sizes = np.array([len(text) for text in texts], np.int64)
        firsts = np.searchsorted(owners, np.arange(len(texts) + 1)).tolist()
        for number, text in enumerate(texts):
            if not text.isascii():
                mine = bounds[firsts[number] : firsts[number + 1]]
                mine.flat[:], sizes[number] = _in_bytes(text, mine.ravel().tolist())

        edges = np.zeros(len(encoded.ids) + 1, np.int64)
        np.cumsum(self._widths[encoded.ids], out=edges[1:])
        starts = edges[encoded.offsets]
        bounds += starts[owners, None]
        first = np.searchsorted(edges, bounds[:, 0], side="right") - 1
        end = np.minimum(np.searchsorted(edges, bounds[:, 1]), len(encoded.ids))
        found = np.stack([first, end], axis=1)

        unsure = (np.diff(starts) != sizes)[owners] | (edges[end] != bounds[:, 1])
        for number in np.unique(owners[unsure]).tolist():
            rows = slice(firsts[number], firsts[number + 1])
            found[rows] = encoded.offsets[number] + self._spans_by_offsets(texts[number], spans[rows, 1:])
        return found

    def _spans_by_offsets(self, text: str, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        encoding = self._reference_for(text).encode(text, add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        first = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
        # A marker that swallows the whitespace after it can reach into a span, but is no part of it.
        first += (offsets[first, 0] < spans[:, 0]) & np.isin(np.array(encoding.ids)[first], self._added_ids)
        return np.stack([first, np.searchsorted(offsets[:, 0], spans[:, 1])], axis=1)

    def _encode_fast(self, texts: Sequence[str]) -> Encoded:
        ids, lengths = self._fast.encode_batch_flat(list(texts), add_special_tokens=False)
        return Encoded(ids, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    def _agrees(self, texts: Sequence[str], encoded: Encoded) -> bool:
        """Compares evenly spaced texts, half of them not ASCII, which is where libraries differ."""
        plain = [number for number, text in enumerate(texts) if ESCAPE[0] not in text]
        unusual = [number for number in plain if not texts[number].isascii()]
        half = _CHECKED_TEXTS // 2
        for number in {n for pool in (plain, unusual) for n in pool[:: max(-(-len(pool) // half), 1)]}:
            text, ids = texts[number], encoded.of(number)
            if len(text) > _CHECKED_CHARACTERS:
                start = (len(text) - _CHECKED_CHARACTERS) // 2
                text = text[start : start + _CHECKED_CHARACTERS]
                ids = self._encode_fast([text]).ids
            if not np.array_equal(ids, self._reference_ids(text)):
                return False
        return True

    def _reference_ids(self, text: str) -> NDArray[np.uint32]:
        encoding = self._reference_for(text).encode_batch_fast([text], add_special_tokens=False)[0]
        return np.array(encoding.ids, np.uint32)

    def _reference_for(self, text: str) -> Any:
        return self._unescaping if ESCAPE in text else self._reference

    @cached_property
    def _definition(self) -> bytes:
        return bytes(self._store.get(self.vocabulary.definition))

    @cached_property
    def _reference(self) -> Any:
        return Tokenizer.from_buffer(self._definition)

    @cached_property
    def _unescaping(self) -> Any:
        """The reference, with a normaliser that removes escapes after special tokens have been matched."""
        definition = json.loads(self._definition)
        remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        normalizers = [remove, *filter(None, [definition["normalizer"]])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        reserved = set(self.vocabulary.reserved)
        for token in definition["added_tokens"]:
            token["normalized"] &= token["content"] not in reserved
        return Tokenizer.from_str(json.dumps(definition))

    @cached_property
    def _fast(self) -> Any:
        self._store.get(self.vocabulary.definition)  # verifies the file
        return tokie.Tokenizer.from_json(str(self._store.file(self.vocabulary.definition, lasting=True)))

    @cached_property
    def _widths(self) -> NDArray[np.uint16]:
        return np.frombuffer(self._store.get(self.vocabulary.widths), "<u2")

    @cached_property
    def _added_ids(self) -> NDArray[np.int64]:
        return np.array(list(self.vocabulary.added.values()), np.int64)


@lru_cache(maxsize=4)
def load_encoder(store: Store, vocabulary: str) -> Encoder:
    return Encoder(store, load_vocabulary(store, vocabulary))


def fast_library_agrees(store: Store, vocabulary: Vocabulary) -> bool:
    """Whether the fast library loads this tokenizer and gives its ids on a fixed set of awkward strings."""
    encoder = Encoder(store, vocabulary)
    texts = _AWKWARD + [f"a{token}b {token} c\n{token}\n{token}{token}" for token in vocabulary.added]
    fast, exact = encoder.encode(texts, fast=True), encoder.encode(texts, fast=False)
    return not fast.suspect and np.array_equal(fast.ids, exact.ids)


def _is_library_fault(error: BaseException) -> bool:
    # A panic in Rust arrives as a BaseException that cannot be imported.
    return type(error).__name__ in ("PanicException", "TokieError", "ValueError", "RuntimeError")


def _joined(each: Sequence[NDArray[np.uint32]]) -> Encoded:
    offsets = np.cumsum([0, *map(len, each)], dtype=np.int64)
    return Encoded(np.concatenate([np.empty(0, np.uint32), *each]), offsets)


def _in_bytes(text: str, places: list[int]) -> tuple[list[int], int]:
    """Rising character positions as byte positions, and the text's size in bytes."""
    total, previous, positions = 0, 0, []
    for place in [*places, len(text)]:
        total += len(text[previous:place].encode())
        positions.append(total)
        previous = place
    return positions[:-1], total
