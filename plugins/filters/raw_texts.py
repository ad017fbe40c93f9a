"""Maps a function over every text of a raw record of any layout, also within strings that hold JSON."""

import json
import re
from collections.abc import Callable
from typing import Any

from headrace.errors import JobError
from headrace.plugins.chat.signals import ID_KEYS, LOGPROB_KEYS

Rewrite = Callable[[str, str], str]
"""Takes a text and the key that it stands under, and returns the new text."""

_TOKEN_KEYS = frozenset({"tokens", "prompt_token_ids", "prompt_logprobs", *ID_KEYS, *LOGPROB_KEYS})
_IMAGE_KEYS = frozenset({"image", "images", "image_url"})
_IMAGE_TYPES = ("image", "image_url", "input_image")
_BASE64 = re.compile(r"(?:data:[\w/+.-]+;base64,|(?=.{1000}))[A-Za-z0-9+/]*={0,2}")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|-?[0-9][0-9.eE+-]*')
_MIN_NUMBER = 10**6


class TextMapper:
    """Returns copies of raw records with their texts, keys and long integers rewritten.

    Images are left as they are. A sampler's tokens are left out, since they spell the old text.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self.has_met_tokens = False

    def map(self, value: Any, key: str = "") -> Any:
        if isinstance(value, str):
            return self._map_string(value, key)
        if isinstance(value, dict):
            return value if value.get("type") in _IMAGE_TYPES else self._map_object(value)
        if isinstance(value, list | tuple):
            return [self.map(each, key) for each in value]
        if isinstance(value, int) and value >= _MIN_NUMBER:
            text = self._rewrite(str(value), key)
            return value if text == str(value) else text
        if value is None or isinstance(value, int | float):
            return value
        raise JobError(
            f"redact: it needs records of JSON values, and the source gives {type(value).__name__}."
        )

    def _map_object(self, value: dict[Any, Any]) -> dict[str, Any]:
        mapped = {}
        for key, child in value.items():
            if key in _TOKEN_KEYS and _spells_tokens(child):
                self.has_met_tokens = True
            else:
                name = str(key)
                mapped[self._rewrite(name, "")] = child if key in _IMAGE_KEYS else self.map(child, name)
        return mapped

    def _map_string(self, text: str, key: str) -> str:
        if _BASE64.fullmatch(text):
            return text
        return self._map_json(text, key) if _is_json(text) else self._rewrite(text, key)

    def _map_json(self, text: str, key: str) -> str:
        """Rewrite JSON token by token, so that it stays valid and keeps its spacing."""

        def replace(match: re.Match[str]) -> str:
            nonlocal key
            token, colon = match[1] or match[0], match[2] or ""
            old = json.loads(token)
            new = old if key in _IMAGE_KEYS and not colon else self.map(old, "" if colon else key)
            key = old if colon else key
            return match[0] if new == old else json.dumps(new, ensure_ascii=token.isascii()) + colon

        return _JSON_TOKEN.sub(replace, text)


def _spells_tokens(value: object) -> bool:
    return isinstance(value, list) or (
        isinstance(value, dict) and not value.keys().isdisjoint({"content", "tokens"})
    )


def _is_json(text: str) -> bool:
    try:
        return text.lstrip()[:1] in ("{", "[") and json.loads(text) is not None
    except ValueError:
        return False
