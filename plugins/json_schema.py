"""Checks JSON values against a JSON Schema."""

from typing import Any

from headrace.errors import JobError


class Schema:
    """A JSON Schema. `label` names it in the `JobError` that is raised if it is faulty."""

    def __init__(self, schema: Any, label: str) -> None:
        import jsonschema_rs  # only jobs with tools or a `json` scorer need it

        if not isinstance(schema, dict):
            raise JobError(f"{label} is not a JSON Schema, which is an object.")
        try:
            # Unless it is offline, the validator fetches any URL or file that a `$ref` names.
            self._validator = jsonschema_rs.validator_for(schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise JobError(f"{label} is not a JSON Schema: {_describe(error)}.") from None

    def find_fault(self, value: Any) -> str:
        """Return why a value does not fit, or the empty string if it does."""
        try:
            self._validator.validate(value)
        except ValueError as error:
            return _describe(error)
        return ""


def _describe(error: Exception) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in getattr(error, "instance_path", ())
    )
    return f"at ${''.join(steps)}, {getattr(error, 'message', error)!s:.200}"
