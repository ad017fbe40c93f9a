"""Compares JSON values."""

from collections.abc import Hashable


def to_comparable(value: object) -> Hashable:
    """Return a key that equal JSON values share. 1 equals 1.0, but not true, and keys have no order."""
    if isinstance(value, dict):
        return frozenset((key, to_comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *map(to_comparable, value)
    return ("bool", value) if isinstance(value, bool) else value
