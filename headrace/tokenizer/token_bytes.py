"""Maps tokens to the bytes that they stand for. `decode` cannot, as a token may hold part of a character."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache

from headrace.store import Store

# Byte-level BPE writes a byte that is not printable as the next free character from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}


def map_ids_to_bytes(
    definition: dict[str, object], tokens: dict[str, int], added: dict[str, int]
) -> dict[int, bytes]:
    """Return each token's bytes by id. `definition` is the content of a `tokenizer.json`.

    Handles added tokens, byte-level BPE, and SentencePiece's byte fallback (`<0x0A>`) and space mark.
    """
    is_byte_level = '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]])
    bytes_by_id = {}
    for token, token_id in tokens.items():
        if token in added:
            bytes_by_id[token_id] = token.encode()
        elif is_byte_level:
            bytes_by_id[token_id] = token.translate(_UNPRINTABLE_BYTES).encode("latin-1", "replace")
        elif len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
            bytes_by_id[token_id] = bytes.fromhex(token[3:5])
        else:
            bytes_by_id[token_id] = token.replace("\u2581", " ").encode()
    return bytes_by_id


class TokenBytes:
    """A two-way map between a stored tokenizer's ids and their bytes, which is loaded on first use."""

    def __init__(self, store: Store, definition_digest: str) -> None:
        self._store = store
        self._definition_digest = definition_digest

    def has_ids(self, ids: Sequence[int]) -> bool:
        """Return whether every id is in the vocabulary."""
        return all(map(self._bytes_by_id.__contains__, ids))

    def to_bytes(self, ids: Sequence[int]) -> list[bytes]:
        """Return the bytes of each token."""
        return list(map(self._bytes_by_id.__getitem__, ids))

    def to_ids(self, pieces: Sequence[bytes]) -> list[int] | None:
        """Return the id of each piece, or None unless every piece is exactly one token."""
        if not all(map(self._ids_by_bytes.__contains__, pieces)):
            return None
        return list(map(self._ids_by_bytes.__getitem__, pieces))

    @cached_property
    def _bytes_by_id(self) -> dict[int, bytes]:
        definition = json.loads(bytes(self._store.get(self._definition_digest)))
        vocab = definition["model"]["vocab"]
        # A Unigram model lists [token, score] pairs in the order of their ids.
        tokens = vocab if isinstance(vocab, dict) else {token: n for n, (token, _) in enumerate(vocab)}
        added = {token["content"]: token["id"] for token in definition["added_tokens"]}
        return map_ids_to_bytes(definition, tokens | added, added)

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        # Byte fallbacks have the lowest ids, so a character's own token overwrites them.
        return {piece: token_id for token_id, piece in sorted(self._bytes_by_id.items())}


@lru_cache(maxsize=2)
def load_token_bytes(store: Store, definition_digest: str) -> TokenBytes:
    """Return the map for a `Vocabulary.definition`. It is cached, so that a worker's parts share it."""
    return TokenBytes(store, definition_digest)
