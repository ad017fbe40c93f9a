"""A source's `where`: conditions on the values of a raw record. They are never evaluated as code."""

import operator
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter, WithJsonSchema
from pydantic_core import to_jsonable_python

from headrace.settings.base import suggest
from headrace.strings.literals import decode_cell, to_float

_BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "at_least": operator.ge,
    "at_most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}
_TESTS = (*_BOUNDS, "not", "exists")
_FLAGS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}  # YAML reads each as a boolean
_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def _check_condition(condition: Any) -> Any:
    """Return a condition as JSON values, or raise `ValueError`."""
    condition = to_jsonable_python(condition)
    tests = condition if isinstance(condition, dict) else {"not": condition}
    if not tests:
        raise ValueError(f"give a value, a list of values, or one of {', '.join(_TESTS)}.")
    for name, wanted in tests.items():
        if name not in _TESTS:
            hint = suggest(name, _TESTS)
            raise ValueError(f"'{name}' is not a condition. {hint} A nested key is written as `a.b`.")
        if name == "not" and any(isinstance(each, dict | list) for each in _to_list(wanted)):
            raise ValueError("a record can be compared only with a text, a number, true, false or null.")
        if name == "exists" and not isinstance(wanted, bool):
            raise ValueError("`exists` is true or false.")
        if name in _BOUNDS and (isinstance(wanted, bool) or _to_magnitude(wanted, _is_date(wanted)) is None):
            raise ValueError(f"`{name}` needs a number, or a date such as 2026-01-31, and not {wanted!r}.")
    return condition


Condition = Annotated[
    Any,
    AfterValidator(_check_condition),
    WithJsonSchema(
        {
            "anyOf": [
                _SCALAR,
                {"type": "array", "items": _SCALAR},
                {"type": "object", "propertyNames": {"enum": [*_TESTS]}},
            ]
        }
    ),
]
"""A value, a list of values of which any will do, or a mapping of `_TESTS` that must all hold."""


def is_met(condition: Any, value: Any) -> bool:
    """Return whether a record's value meets a condition. Raise `ValueError` if a bound cannot apply to it."""
    if value != value or (isinstance(value, str) and not value.strip()):  # NaN, or an empty cell
        value = None
    if not isinstance(condition, dict):
        return _equals_any(condition, value)
    return all(_passes(name, wanted, value) for name, wanted in condition.items())


def _passes(name: str, wanted: Any, value: Any) -> bool:
    if name == "not":
        return not _equals_any(wanted, value)
    if name == "exists":
        return bool(wanted) == (value is not None)
    if value is None:
        return False
    is_date = _is_date(wanted)
    magnitude, bound = _to_magnitude(value, is_date), _to_magnitude(wanted, is_date)
    if magnitude is None or bound is None:
        raise ValueError("not a date such as 2026-01-31" if is_date else "not a number")
    return _BOUNDS[name](magnitude, bound)


def _equals_any(wanted: Any, value: Any) -> bool:
    """Return whether the value, or any of its items, is one of those wanted."""
    values = _to_list(decode_cell(value))
    return any(_equals(each, item) for each in _to_list(wanted) for item in values)


def _equals(wanted: Any, value: Any) -> bool:
    if isinstance(wanted, str) and isinstance(value, str) and wanted.isdecimal():  # a code, such as "02134"
        return wanted == value.strip()
    return bool(_to_comparable(wanted) == _to_comparable(value))


def _to_comparable(value: Any) -> Any:
    """Make a cell's `4.0`, `TRUE` and ` Up` equal 4, true and `up`."""
    if value is None or isinstance(value, int | float | dict | list):
        return value
    text = str(value).strip().casefold()
    for number_type in (int, to_float):  # a long id must not be rounded
        with suppress(ValueError):
            return number_type(text) if text[-1:].isdigit() else _FLAGS.get(text, text)
    return text


def _is_date(bound: Any) -> bool:
    return isinstance(bound, str) and _to_magnitude(bound, False) is None


def _to_magnitude(value: Any, is_date: bool) -> float | None:
    """Return a number, or the Unix time of a date, which is in UTC unless it says otherwise. Or else None."""
    with suppress(ValueError, TypeError, OverflowError):
        if not is_date:
            return to_float(value)
        moment = _create_date_parser().validate_python(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


@cache
def _create_date_parser() -> TypeAdapter[datetime]:
    return TypeAdapter(datetime)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
