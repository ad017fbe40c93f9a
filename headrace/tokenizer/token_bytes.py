"""The bytes that each token stands for. Decoding cannot give them, as a token may hold half a character."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache

from headrace.store import Store

# Byte-level BPE writes a byte that is not printable as the next free character from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}


def spell(definition: dict[str, object], tokens: dict[str, int], added: dict[str, int]) -> dict[int, bytes]:
    byte_level = '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]])
    spelled = {}
    for token, number in tokens.items():
        if token in added:
            spelled[number] = token.encode()
        elif byte_level:
            spelled[number] = token.translate(_HIDDEN).encode("latin-1", "replace")
        elif len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
            spelled[number] = bytes.fromhex(token[3:5])
        else:
            spelled[number] = token.replace("\u2581", " ").encode()
    return spelled


class TokenBytes:
    def __init__(self, store: Store, definition: str) -> None:
        self._store, self._definition = store, definition

    def knows(self, ids: Sequence[int]) -> bool:
        return all(map(self._bytes.__contains__, ids))

    def of(self, ids: Sequence[int]) -> list[bytes]:
        return list(map(self._bytes.__getitem__, ids))

    def ids_of(self, pieces: Sequence[bytes]) -> list[int] | None:
        """None unless each piece is one token."""
        known = all(map(self._ids.__contains__, pieces))
        return list(map(self._ids.__getitem__, pieces)) if known else None

    @cached_property
    def _bytes(self) -> dict[int, bytes]:
        definition = json.loads(bytes(self._store.get(self._definition)))
        listed = definition["model"]["vocab"]
        tokens = listed if isinstance(listed, dict) else {token: n for n, (token, _) in enumerate(listed)}
        added = {token["content"]: token["id"] for token in definition["added_tokens"]}
        return spell(definition, tokens | added, added)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # Byte fallbacks have the lowest ids, so a character's own token takes their place.
        return {piece: number for number, piece in sorted(self._bytes.items())}


@lru_cache(maxsize=2)
def load_token_bytes(store: Store, definition: str) -> TokenBytes:
    return TokenBytes(store, definition)
