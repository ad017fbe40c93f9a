"""Maps a function over every text of a raw record of any layout, also within strings that hold JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from headrace.errors import JobError
from headrace.plugin.pieces import SCALAR_TYPES
from headrace.plugins.chat.signals import ID_KEYS, LOGPROB_KEYS

Rewrite = Callable[[str, str], str]
"""Takes a text and the key that it stands under, and returns the new text."""

_TOKEN_KEYS = frozenset({"prompt_token_ids", "prompt_logprobs", *ID_KEYS, *LOGPROB_KEYS})
_BESIDE_TOKENS = frozenset({"role", "message", *_TOKEN_KEYS})
"""Without one of these keys beside it, `tokens` is the user's own."""
_IMAGE_KEYS = frozenset({"image", "images", "image_url"})
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_PART_KEYS = frozenset({"url", "path", "data", "source"})
_IMAGE_REFERENCE = re.compile(r"[^\s/]*/\S*|\S*\.(?:png|jpe?g|gif|webp|bmp|tiff?)", re.IGNORECASE)
_BASE64 = re.compile(r"(?:data:[\w/+.-]+;base64,|(?=.{1000}))[A-Za-z0-9+/]*={0,2}")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|-?[0-9][0-9.eE+-]*')
_MIN_NUMBER, _MAX_NUMBER = 10**6, 10**19


class TextMapper:
    """Returns copies of raw records with their texts, keys and long whole numbers rewritten.

    Images and their addresses stay as they are. A sampler's tokens are left out, as they spell the old text.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self.has_met_tokens = False

    def map(self, value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return self._map_string(value, key)
        if isinstance(value, dict):
            return self._map_object(value, "image" if value.get("type") in _IMAGE_TYPES else key)
        if isinstance(value, list | tuple):
            return [self.map(each, key) for each in value]
        if isinstance(value, int | float | Decimal):
            is_long = _MIN_NUMBER <= value < _MAX_NUMBER and not value % 1  # pandas writes 4155550123.0
            old = str(int(value)) if is_long else ""
            return value if not old or (new := self._rewrite(old, key)) == old else new
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # an image
                return self._map_string(value.decode(), key).encode()
        if value is None or isinstance(value, SCALAR_TYPES):
            return value
        raise JobError(
            f"redact: it needs records of plain values, and the source gives {type(value).__name__}."
        )

    def _map_object(self, value: dict[Any, Any], parent: str) -> dict[str, Any]:
        mapped = {}
        for key, child in value.items():
            is_sampled = key in _TOKEN_KEYS or (key == "tokens" and not _BESIDE_TOKENS.isdisjoint(value))
            if is_sampled and _spells_tokens(child):
                self.has_met_tokens = True
            else:
                mapped[self._rewrite(str(key), "")] = self.map(child, _name_key(str(key), parent))
        return mapped

    def _map_string(self, text: str, key: str) -> str:
        if _BASE64.fullmatch(text) or (key in _IMAGE_KEYS and _IMAGE_REFERENCE.fullmatch(text)):
            return text
        return self._map_json(text, key) if _is_json(text) else self._rewrite(text, key)

    def _map_json(self, text: str, key: str) -> str:
        """Rewrite JSON token by token, so that it stays valid and keeps its spacing."""

        def replace(match: re.Match[str]) -> str:
            nonlocal key
            token, colon = match[1] or match[0], match[2] or ""
            old = json.loads(token)
            new = self.map(old, "" if colon else key)
            key = _name_key(old, key) if colon else key
            return match[0] if new == old else json.dumps(new, ensure_ascii=token.isascii()) + colon

        return _JSON_TOKEN.sub(replace, text)


def _name_key(key: str, parent: str) -> str:
    return parent if parent in _IMAGE_KEYS and key in _IMAGE_PART_KEYS else key


def _spells_tokens(value: object) -> bool:
    return isinstance(value, list) or (
        isinstance(value, dict) and not value.keys().isdisjoint({"content", "tokens"})
    )


def _is_json(text: str) -> bool:
    try:
        return text.lstrip()[:1] in ("{", "[") and json.loads(text) is not None
    except ValueError:
        return False
