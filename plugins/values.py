"""Reads single values of raw records, such as a text or a flag, and describes values in errors."""

import math
from collections.abc import Iterable

from headrace.plugin import Invalid
from headrace.strings.literals import to_float


def parse_bool(value: object) -> bool | None:
    """Return a boolean, also for the texts "true" and "false". Anything else, even 0 or 1, gives None."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def parse_flag(value: object) -> bool | None:
    """Return a boolean as `parse_bool` does, and also for 0 and 1."""
    if value in (0, 1, "0", "1", "0.0", "1.0"):
        return value in (1, "1", "1.0")
    return parse_bool(value)


def parse_number(value: object, label: str) -> float | None:
    """Return a value as a float, or None for null, NaN and an empty cell, which must not count as 0.

    Raise `Invalid`, naming the value by `label`, if it is no number or its magnitude exceeds 1e30.
    """
    if value is None or value == "":
        return None
    try:
        number = to_float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if abs(number) > 1e30:
        description = repr(value[:20]) if isinstance(value, str) else describe_value(value)
        raise Invalid("not a number", f"{label} is {description}")
    return None if math.isnan(number) else number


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


def describe_keys(keys: Iterable[str]) -> str:
    """List a record's first keys for an error message."""
    return f"the record has {', '.join(map(repr, list(keys)[:12])) or 'no keys'}"
