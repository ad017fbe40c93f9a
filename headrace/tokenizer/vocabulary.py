"""A tokenizer as the store keeps it."""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from headrace.store import Store

ESCAPE = "\ufdd0\ufdef\ufdd1"
"""Noncharacters that break up a special token's spelling in data. The encoder reads past them."""


class Vocabulary(Struct, frozen=True):
    definition: str
    """The digest of the `tokenizers` JSON, which adds no tokens of its own."""
    widths: str
    """The digest of each token's length in bytes, as uint16."""
    added: dict[str, int]
    """The tokens that are found by their spelling, and their ids."""
    reserved: list[str]
    """Those of `added` that data must not be able to produce."""
    stops: list[str]
    """The tokens that end generation."""
    named: dict[str, str]
    """`bos_token` and its like, for templates."""
    prefix: list[int]
    suffix: list[int]
    """What the tokenizer puts around a single text."""
    eos: int | None
    pad: int
    templates: dict[str, str]
    context: int | None
    """The model's longest sequence, if it states one."""


@lru_cache(maxsize=8)
def load_vocabulary(store: Store, name: str) -> Vocabulary:
    return store.get_value(name, Vocabulary)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `spellings`. As a trie it stays quick with thousands of reserved tokens."""
    return _any_of(tuple(spellings))


@lru_cache(maxsize=16)
def _any_of(spellings: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(_trie(spellings) if spellings else "(?!)")


def _trie(spellings: Iterable[str]) -> str:
    branches: dict[str, list[str]] = {}
    for spelling in spellings:
        branches.setdefault(spelling[:1], []).append(spelling[1:])
    choices = [re.escape(first) + _trie(rests) for first, rests in sorted(branches.items()) if first]
    if "" in branches:
        return f"(?:{'|'.join(choices)})?" if choices else ""
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


class Escaper:
    """Marks the spellings of reserved tokens in data, so that they are encoded as ordinary text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pattern = any_of(token for token in vocabulary.reserved if len(token) > 1)
        self.search = self._pattern.search

    def __call__(self, text: str) -> str:
        while self.search(text):  # one spelling can hide another that overlaps it
            text = self._pattern.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        return text
