"""Builds the JSON Schema of a job file, with the keys of all installed plugins."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from headrace.cli.schema.keys import Section, iter_key_groups, read_field_docstrings
from headrace.plugin.registry import list_installed

Schema = dict[str, Any]

_STRING = {"type": "string"}
_IMPORT_PATH = {"type": "string", "pattern": ":"}
"""A plugin that is not installed, and is named as `module:Class`."""
_MARKDOWN_LINK = re.compile(r"\[([^]]+)]\([^)]+\)")


class _SchemaGenerator(GenerateJsonSchema):
    """Pydantic's generator, with no field titles, and with each field's docstring as its description."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().model_schema(schema)
        for name, docstring in read_field_docstrings(schema["cls"]).items():
            if name in json_schema["properties"]:
                json_schema["properties"][name]["description"] = _MARKDOWN_LINK.sub(r"\1", docstring)
        return json_schema


def build_job_schema() -> Schema:
    """Return the schema of a job file. Each section accepts the keys of the engine and of every plugin."""
    key_groups = list(iter_key_groups())
    refs, generated = models_json_schema(
        [(keys.model, "validation") for keys in key_groups], schema_generator=_SchemaGenerator
    )
    definitions = dict(generated["$defs"])

    def merge_properties(*sections: Section) -> Schema:
        """Merge the properties of these sections' classes, and remove those classes from `definitions`.

        A key that plugins define differently accepts any of their definitions.
        """
        variants: dict[str, list[Schema]] = {}
        for keys in key_groups:
            if keys.section not in sections:
                continue
            class_name = refs[keys.model, "validation"]["$ref"].rpartition("/")[2]
            definitions.pop(class_name, None)
            for key, schema in generated["$defs"][class_name]["properties"].items():
                variants[key] = [*(other for other in variants.get(key, []) if other != schema), schema]
        return {
            key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in variants.items()
        }

    job = _build_section("kind", "kind", ["kind", "model", "sources"], merge_properties("job", "both"))
    source = _build_section("source", "use", ["path"], merge_properties("source", "both"))
    augmenter = _build_section("augmenter", "use", ["use"], merge_properties("augment"))
    properties = job["properties"]
    properties["sources"]["items"] = {"anyOf": [_STRING, source]}
    properties["augment"]["items"] = {"anyOf": [_STRING, augmenter]}
    filter_entry = _build_section("filter", "use", ["use"], merge_properties("filter"))
    properties["filters"]["items"] = {"anyOf": [_STRING, filter_entry]}
    scorer = _build_section("scorer", "use", ["use"], merge_properties("scorer"))
    properties["scorers"]["items"] = {"anyOf": [_STRING, scorer]}
    properties["train"] |= _build_section("objective", "objective", [], merge_properties("train"))
    exporter = _build_section("exporter", "use", ["use"], merge_properties("export"))
    properties["export"]["items"] = {"anyOf": [_STRING, exporter]}
    for key in ("schedule", "notify"):
        properties[key]["anyOf"].insert(0, _STRING)
    return {"$schema": _SchemaGenerator.schema_dialect, "title": "Headrace job", **job, "$defs": definitions}


def _build_section(group: str, plugin_key: str, required: list[str], properties: Schema) -> Schema:
    """Return the schema of a mapping whose `plugin_key` names a plugin of `group`.

    Unknown keys are refused, unless the plugin is named by an import path: that one may add any keys.
    """
    plugin_schema = {name: value for name, value in properties[plugin_key].items() if name == "description"}
    plugin_schema["anyOf"] = [{"enum": [*list_installed(group)]}, _IMPORT_PATH]
    return {
        "type": "object",
        "required": required,
        "properties": properties | {plugin_key: plugin_schema},
        "if": {"required": [plugin_key], "properties": {plugin_key: _IMPORT_PATH}},
        "else": {"propertyNames": {"enum": [*properties]}},
    }
