"""The type of a job key that names a plugin, alone or with that plugin's settings."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema


def _check_shape(value: object) -> object:
    if not isinstance(value.get("use") if isinstance(value, dict) else value, str):
        raise ValueError("expected a plugin's name, or a mapping with that name under `use`.")
    return value


_NAME = {"type": "string"}

PluginSpec = Annotated[
    str | dict[Any, Any],
    BeforeValidator(_check_shape),
    WithJsonSchema({"anyOf": [_NAME, {"type": "object", "required": ["use"], "properties": {"use": _NAME}}]}),
]
"""Either `NAME` or `{use: NAME, key: value}`. `PluginRef.from_spec` finds the plugin and checks the keys."""


@dataclass(frozen=True)
class PluginGroup:
    """Annotates a `PluginSpec` in another plugin's `Settings`, so that reading the job checks its keys."""

    name: str
