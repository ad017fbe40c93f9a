"""The keys of raw records: their spelling, and dotted paths through them."""

import re
from collections import Counter
from functools import lru_cache
from typing import Any

from headrace.strings.literals import decode_cell


@lru_cache(maxsize=4096)
def to_snake_case(key: object) -> str:
    """Return a key in snake case: `Tool Calls`, `toolCalls` and `tool-calls` all become `tool_calls`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", str(key).strip()).lower()


def snake_case_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with its keys in snake case. Keys that would collide stay as they are."""
    new_keys = _normalize_keys(tuple(record))
    if new_keys is None:
        return record
    return dict(zip(new_keys, record.values(), strict=True))


@lru_cache(maxsize=256)
def _normalize_keys(keys: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the new keys, or None if none changes. Most records share their keys, so this is cached."""
    snake_keys = list(map(to_snake_case, keys))
    counts = Counter(snake_keys)
    new_keys = tuple(new if counts[new] == 1 else old for old, new in zip(keys, snake_keys, strict=True))
    return None if new_keys == keys else new_keys


def follow_path(value: Any, path: str) -> tuple[str | None, Any]:
    """Follow a dotted path of keys and list indices. A key may have dots of its own, and be in any case.

    Return the path as the record spells it, with `[]` for an index, and the value. Both are None if the
    record has no such path.
    """
    spelling, steps = "", path.split(".")
    while steps:
        value = decode_cell(value)
        if isinstance(value, list) and steps[0].removeprefix("-").isdecimal():
            index = int(steps.pop(0))
            if not -len(value) <= index < len(value):
                return None, None
            spelling, value = f"{spelling}[]", value[index]
            continue
        for count in range(len(steps) if isinstance(value, dict) else 0, 0, -1):
            if (key := _find_key(value, ".".join(steps[:count]))) is not None:
                spelling, value, steps = f"{spelling}.{key}", value[key], steps[count:]
                break
        else:
            return None, None
    return spelling.removeprefix("."), value


def _find_key(record: dict[str, Any], name: str) -> str | None:
    if name in record:
        return name
    name = to_snake_case(name)
    return next((key for key in record if to_snake_case(key) == name), None)
