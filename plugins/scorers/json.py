"""The `json` scorer."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from pydantic import Field, JsonValue

from headrace.errors import JobError
from headrace.plugin import Reply
from headrace.plugin.scorer import Answer, Rating, ScorerContext
from headrace.plugins.json_schema import Schema
from headrace.plugins.scorers.json_values import to_comparable
from headrace.plugins.scorers.reference import ReferenceScorer, ReferenceSettings
from headrace.strings.encoding import decode_text

# Pydantic warns that `schema` hides a deprecated method of its own, which nothing here calls.
warnings.filterwarnings("ignore", 'Field name "schema" in "JsonSettings"')


class JsonSettings(ReferenceSettings):
    """The keys of the `json` scorer."""

    schema: str | dict[str, JsonValue] = Field(default_factory=dict)  # type: ignore[assignment]
    """A JSON Schema, or the path of a file that holds one. Default: any JSON fits."""


class Json(ReferenceScorer):
    """1 if the text is JSON that fits a schema."""

    Settings = JsonSettings
    submetrics = ("fields",)

    @classmethod
    def read_inputs(cls, settings: Any, folder: Path) -> object:
        schema = settings.schema
        if isinstance(schema, str):
            path = folder / Path(schema).expanduser()
            try:
                text = decode_text(path.read_bytes())
                schema = (
                    yaml.safe_load(text) if path.suffix in (".yaml", ".yml") else msgspec.json.decode(text)
                )
            except (OSError, ValueError, yaml.YAMLError) as error:
                raise JobError(
                    f"cannot read the schema {path}: {getattr(error, 'strerror', error)}."
                ) from None
        Schema(schema, "`schema`")
        return schema

    def applies_to(self, record: dict[str, Any]) -> bool:
        """Leave out the records whose reference is not JSON itself, such as a reply that calls a tool."""
        return record.get(self.settings.reference) is None or not _decode(self.read_reference(record))[1]

    def score(self, record: dict[str, Any], reply: Reply) -> float:
        return self._rate(Schema(self.read_inputs(self.settings, Path()), "`schema`"), record, reply).score

    def rate_answers(self, answers: Sequence[Answer], context: ScorerContext) -> list[Rating]:
        schema = Schema(self.read_inputs(self.settings, context.folder), "`schema`")
        return [self._rate(schema, *answer) for answer in answers]

    def _rate(self, schema: Schema, record: dict[str, Any], reply: Reply) -> Rating:
        value, fault = _decode(reply)
        fault = fault or schema.find_fault(value)
        subscores = {}
        if isinstance(reference := _decode(self.read_reference(record))[0], dict):
            expected, given = dict(_iter_fields(reference)), dict(_iter_fields(value))
            subscores["fields"] = len(expected.items() & given.items()) / len(expected | given)
        return Rating(float(not fault), subscores, fault)


def _decode(reply: Reply) -> tuple[Any, str]:
    """Return the JSON value of a reply's content and "", or else None and why it is not JSON."""
    try:
        return msgspec.json.decode(reply.content), ""
    except (ValueError, RecursionError) as error:
        return None, str(error)


def _iter_fields(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Hashable]]:
    """Yield the path and the value of each field. Objects are opened, and a list is one value."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _iter_fields(item, (*path, key))
    else:
        yield path, to_comparable(value)
