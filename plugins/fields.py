"""Reads a raw record's keys, through a source's `fields` map."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.plugin import Invalid
from headrace.settings import suggest


def check_fields(fields: dict[str, str], known: Iterable[str]) -> dict[str, str]:
    known = list(known)
    for name in fields:
        if name not in known:
            hint = (
                "Write it as {the name here: your name}." if fields[name] in known else suggest(name, known)
            )
            raise ValueError(f"'{name}' is not a field. {hint}")
    return fields


def as_record(raw: object, fields: Mapping[str, str]) -> dict[str, Any]:
    """The record with the mapped keys under their new names. A name may be a path such as `data.0.text`."""
    if not isinstance(raw, dict):
        raise Invalid("not an object", f"the record is {describe(raw)}")
    if not fields:
        return raw
    record = {key: value for key, value in raw.items() if key not in fields.values()}
    for name, path in fields.items():
        record[name] = _follow(raw, path)
    if all(record[name] is None for name in fields):
        raise Invalid("missing field", f"`fields` names {', '.join(fields.values())}; {keys_of(raw)}")
    return record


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


def _follow(record: dict[str, Any], path: str) -> Any:
    if path in record:
        return record[path]
    value: Any = record
    for key in path.split("."):
        if isinstance(value, list) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value
