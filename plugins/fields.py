"""Reads raw records for any kind: applies a source's `fields`, normalises keys, and coerces values."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.settings.base import suggest
from headrace.shards.accounting import Account

_UNREADABLE_REASONS = ("invalid JSON", "malformed row", "not UTF-8", "not an object")
"""The drop reasons of records whose keys were never looked at."""


def check_fields(fields: dict[str, str], valid_names: Iterable[str]) -> dict[str, str]:
    """Return the `fields` setting, or raise `ValueError` if it maps a name that the kind does not have."""
    valid_names = list(dict.fromkeys([*valid_names, "group"]))
    for name in fields:
        if name not in valid_names:
            is_reversed = fields[name] in valid_names
            hint = "Write it as {the name here: your name}." if is_reversed else suggest(name, valid_names)
            raise ValueError(f"'{name}' is not a field. {hint}")
    return fields


def check_fields_present(fields: Mapping[str, str], account: Account) -> None:
    """Raise `JobError` if `fields` names a key that no record of the source has.

    Such a key is taken to be misspelt, even if the layout can do without it.
    """
    readable_count = account.read - sum(account.dropped.get(reason, 0) for reason in _UNREADABLE_REASONS)
    for name, path in fields.items():
        if account.notes.get(_missing_key_note(path), 0) >= max(readable_count, 1):
            raise JobError(f"`fields` reads {name} from '{path}', and no record has that key.")


def require_object(raw: object) -> dict[str, Any]:
    """Return the raw record if it is a dictionary, or raise `Invalid`."""
    if not isinstance(raw, dict):
        raise Invalid("not an object", f"the record is {describe_value(raw)}")
    return raw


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


def apply_fields(
    raw: object, fields: Mapping[str, str], notes: Notes, *, has_group: bool = False
) -> dict[str, Any]:
    """Return the record with its keys in snake case, and with `fields` applied.

    `fields` maps each of the kind's names to a key of the record, or to a path such as `data.0.text`. A
    missing value becomes None, and is counted in `notes`, so that a key that no record has can be reported.

    `group` is left to `read_group`, and its key stays in the record, unless the kind's records `has_group`.
    """
    raw = snake_case_keys(require_object(raw))
    if "group" in fields and not has_group:
        fields = {name: path for name, path in fields.items() if name != "group"}
    if not fields:
        return raw
    raw_keys = {path: path if path in raw else to_snake_case(path) for path in fields.values()}
    record = {key: value for key, value in raw.items() if key not in raw_keys.values()}
    for name, path in fields.items():
        record[name] = raw[raw_keys[path]] if raw_keys[path] in raw else _follow_path(raw, path)
    notes.update(
        {
            _missing_key_note(path)
            for name, path in fields.items()
            if record[name] is None and raw_keys[path] not in raw
        }
    )
    return record


def read_group(raw: object, fields: Mapping[str, str], notes: Notes) -> bytes | None:
    """Return the group that `fields` names for a raw record, as `Kind.named_group` does."""
    if "group" not in fields:
        return None
    record = raw if isinstance(raw, dict) else {}  # a MIDI file or a collection's query has no keys
    group = apply_fields(record, {"group": fields["group"]}, notes, has_group=True)["group"]
    if group in (None, ""):
        notes["records with no `group`, split by their content"] += 1
        return None
    return encode_group(group)


def encode_group(group: object) -> bytes:
    """Return a group's name as bytes, such that 1.0, 1 and "1" name the same group."""
    if isinstance(group, float) and group.is_integer():
        group = int(group)
    return parse_text(group, "`group`").encode()


def parse_bool(value: object) -> bool | None:
    """Return a boolean, also for the texts "true" and "false". Anything else, even 0 or 1, gives None."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def parse_text(value: object, where: str) -> str:
    """Return a string, number or null as text. Raise `Invalid`, naming `where`, for NaN or anything else."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return repr(value)
    raise Invalid("not text", f"{where} is {describe_value(value)}")


def describe_value(value: object) -> str:
    """Describe a value for an error message: by its type, such as "a list", or else by its `repr`."""
    names = {dict: "an object", list: "a list", str: "a string", bytes: "binary data", type(None): "null"}
    return names.get(type(value), repr(value)[:40])


def describe_keys(record: Mapping[str, Any]) -> str:
    """List a record's first keys for an error message."""
    return f"the record has {', '.join(map(repr, list(record)[:12])) or 'no keys'}"


def _missing_key_note(path: str) -> str:
    return f"records without '{path}', which `fields` names"


def _follow_path(record: dict[str, Any], path: str) -> Any:
    """Return the value at a dotted path of keys and list indices, or None if there is none."""
    value: Any = record
    for key in path.split("."):
        if isinstance(value, list) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            mapping = value if isinstance(value, dict) else {}
            value = mapping[key] if key in mapping else snake_case_keys(mapping).get(to_snake_case(key))
    return value
