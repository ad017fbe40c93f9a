"""Compares JSON values, and checks them against a JSON Schema."""

from collections.abc import Hashable
from typing import Any

from headrace.errors import JobError


def to_comparable(value: object) -> Hashable:
    """Return a key that equal JSON values share. 1 equals 1.0, but not true, and keys have no order."""
    if isinstance(value, dict):
        return frozenset((key, to_comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *map(to_comparable, value)
    return ("bool", value) if isinstance(value, bool) else value


class Schema:
    """A JSON Schema. `label` names it in the `JobError` that is raised if it is faulty."""

    def __init__(self, schema: Any, label: str) -> None:
        from jsonschema import SchemaError, validators  # slow to import
        from referencing import Registry

        if not isinstance(schema, dict):
            raise JobError(f"{label} is not a JSON Schema, which is an object.")
        validator = validators.validator_for(schema, default=validators.Draft202012Validator)
        try:
            validator.check_schema(schema)
        except SchemaError as error:
            raise JobError(f"{label} is not a JSON Schema: at {error.json_path}, {error.message}.") from None
        self._label = label
        # Without a registry of its own, the validator would fetch any URL that a `$ref` names.
        self._validator = validator(schema, registry=Registry())

    def find_fault(self, value: Any) -> str:
        """Return why a value does not fit, or the empty string if it does."""
        from referencing.exceptions import Unresolvable

        try:
            error = next(iter(self._validator.iter_errors(value)), None)
        except Unresolvable as unresolvable:
            raise JobError(f"{self._label} refers to {unresolvable.ref}, which it does not hold.") from None
        return f"at {error.json_path}, {error.message[:200]}" if error else ""
