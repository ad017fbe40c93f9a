"""The stored form of a tokenizer, and the escaping that keeps data from producing its special tokens."""

import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct, field

from headrace.store import Store

ESCAPE = "\ufdd0\ufdef\ufdd1"
"""Unicode noncharacters that break up a special token's text in data. The encoder removes them again."""


class Vocabulary(Struct, frozen=True):
    """A stored tokenizer, with what the kinds need to know about its model."""

    definition: str
    """The digest of the `tokenizer.json`, without its post-processor, truncation and padding."""
    widths: str
    """The digest of an array of each token's length in bytes, as little-endian uint16 by id."""
    added: dict[str, int]
    """The ids of the added tokens, which are matched literally before the rest of a text is tokenized."""
    reserved: list[str]
    """The added tokens that data must not be able to produce: special tokens, stops and turn markers."""
    stops: list[str]
    """The added tokens that the tokenizer or the model's configs declare as EOS."""
    special_tokens_map: dict[str, str] = field(name="named")
    """`bos_token`, `eos_token` and the like, which chat templates get as variables."""
    prefix: list[int]
    """The ids that the tokenizer puts before a single text, such as BOS or `[CLS]`."""
    suffix: list[int]
    """The ids that the tokenizer puts after a single text, such as `[SEP]`."""
    eos: int | None
    """The tokenizer's `eos_token_id`."""
    pad: int
    """The id to pad with: `pad_token_id`, or else `eos_token_id`, or else 0."""
    templates: dict[str, str]
    """The model's chat templates by name. A single template is named `default`."""
    context: int | None
    """The model's context length, if it states one."""


@lru_cache(maxsize=8)
def load_vocabulary(store: Store, digest: str) -> Vocabulary:
    return store.get_value(digest, Vocabulary)


def compile_literals(literals: Iterable[str]) -> re.Pattern[str]:
    """Return a regular expression that matches any of the strings, and prefers the longest.

    The expression is a trie, so it stays quick with thousands of reserved tokens. Given no strings, it never
    matches.
    """
    return _compile_literals(tuple(literals))


@lru_cache(maxsize=16)
def _compile_literals(literals: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(_trie_pattern(literals) if literals else "(?!)")


def _trie_pattern(literals: Iterable[str]) -> str:
    """Return a pattern that branches on the first character. An empty string makes the rest optional."""
    branches: dict[str, list[str]] = {}
    for literal in literals:
        branches.setdefault(literal[:1], []).append(literal[1:])
    alternatives = [
        re.escape(first) + _trie_pattern(suffixes) for first, suffixes in sorted(branches.items()) if first
    ]
    if "" in branches:
        return f"(?:{'|'.join(alternatives)})?" if alternatives else ""
    return alternatives[0] if len(alternatives) == 1 else f"(?:{'|'.join(alternatives)})"


class Escaper:
    """Escapes reserved tokens in data, so that they are encoded as ordinary text.

    Calling it inserts `ESCAPE` after the first character of each, so a token of one character cannot be
    escaped. `search` finds the first token that needs escaping.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pattern = compile_literals(token for token in vocabulary.reserved if len(token) > 1)
        self.search = self._pattern.search

    def __call__(self, text: str) -> str:
        while self.search(text):  # one token can hide another that overlaps it
            text = self._pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)
        return text
