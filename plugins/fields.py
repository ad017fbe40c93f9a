"""Reads a raw record's keys, through a source's `fields` map."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.accounts import Account
from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.settings import suggest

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


def as_record(raw: object, fields: Mapping[str, str], notes: Notes) -> dict[str, Any]:
    """The record with the mapped keys under their new names. A name may be a path such as `data.0.text`."""
    raw = as_object(raw)
    if not fields:
        return raw
    record = {key: value for key, value in raw.items() if key not in fields.values()}
    for name, path in fields.items():
        record[name] = _follow(raw, path)
    notes.update(
        {_lacking(path) for name, path in fields.items() if record[name] is None and path not in raw}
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
    if path in record:
        return record[path]
    value: Any = record
    for key in path.split("."):
        if isinstance(value, list) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value
