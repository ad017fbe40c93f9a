"""Reads a raw record's keys, through a source's `fields` map."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.settings.base import suggest
from headrace.shards.accounting import Account

_UNREAD = ("invalid JSON", "malformed row", "not UTF-8", "not an object")


def check_fields(fields: dict[str, str], known: Iterable[str]) -> dict[str, str]:
    known = list(known)
    for name in fields:
        if name not in known:
            hint = (
                "Write it as {the name here: your name}." if fields[name] in known else suggest(name, known)
            )
            raise ValueError(f"'{name}' is not a field. {hint}")
    return fields


def check_found(fields: Mapping[str, str], account: Account) -> None:
    """A key that no record has is misspelt, even where the layout can do without it."""
    records = account.read - sum(account.dropped.get(reason, 0) for reason in _UNREAD)
    for name, path in fields.items():
        if account.notes.get(_lacking(path), 0) >= max(records, 1):
            raise JobError(f"`fields` reads {name} from '{path}', and no record has that key.")


def as_object(raw: object) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise Invalid("not an object", f"the record is {describe(raw)}")
    return raw


@lru_cache(maxsize=4096)
def plain_key(key: object) -> str:
    """`Tool Calls`, `toolCalls` and `tool-calls` are all `tool_calls`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])", "_", str(key).strip()).lower()


def with_plain_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Keys that would become equal stay as they are."""
    if (renamed := _renamed(tuple(record))) is None:
        return record
    return dict(zip(renamed, record.values(), strict=True))


@lru_cache(maxsize=256)
def _renamed(keys: tuple[str, ...]) -> tuple[str, ...] | None:
    plain = list(map(plain_key, keys))
    counts = Counter(plain)
    renamed = tuple(new if counts[new] == 1 else old for old, new in zip(keys, plain, strict=True))
    return None if renamed == keys else renamed


def as_record(raw: object, fields: Mapping[str, str], notes: Notes) -> dict[str, Any]:
    """The record with the mapped keys under their new names. A name may be a path such as `data.0.text`."""
    raw = with_plain_keys(as_object(raw))
    if not fields:
        return raw
    paths = {path: path if path in raw else plain_key(path) for path in fields.values()}
    record = {key: value for key, value in raw.items() if key not in paths.values()}
    for name, path in fields.items():
        record[name] = raw[paths[path]] if paths[path] in raw else _follow(raw, path)
    notes.update(
        {_lacking(path) for n, path in fields.items() if record[n] is None and paths[path] not in raw}
    )
    return record


def flag_of(value: object) -> bool | None:
    """A boolean, also as a table's cell spells it. Numbers are not taken for one."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def text_of(value: object, what: str) -> str:
    """Null is empty, and a number is written out."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return repr(value)
    raise Invalid("not text", f"{what} is {describe(value)}")


def describe(value: object) -> str:
    names = {dict: "an object", list: "a list", str: "a string", bytes: "binary data", type(None): "null"}
    return names.get(type(value), repr(value)[:40])


def keys_of(record: Mapping[str, Any]) -> str:
    return f"the record has {', '.join(map(repr, list(record)[:12])) or 'no keys'}"


def _lacking(path: str) -> str:
    return f"records without '{path}', which `fields` names"


def _follow(record: dict[str, Any], path: str) -> Any:
    value: Any = record
    for key in path.split("."):
        if isinstance(value, list) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            known = value if isinstance(value, dict) else {}
            value = known[key] if key in known else with_plain_keys(known).get(plain_key(key))
    return value
