"""The JSON Schema of a job file, with the keys of all installed plugins."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from headrace.cli.schema.keys import all_keys, meanings
from headrace.plugin.registry import list_installed

Schema = dict[str, Any]

_OWN_PLUGIN = {"type": "string", "pattern": ":"}


class _Described(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().model_schema(schema)
        for name, text in meanings(schema["cls"]).items():
            if name in found["properties"]:
                found["properties"][name]["description"] = re.sub(r"\[([^]]+)]\([^)]+\)", r"\1", text)
        return found


def job_schema() -> Schema:
    keys = list(all_keys())
    names, shared = models_json_schema(
        [(each.model, "validation") for each in keys], schema_generator=_Described
    )
    definitions = dict(shared["$defs"])

    def properties(*places: str) -> Schema:
        """Plugins may give one key different types."""
        found: dict[str, list[Schema]] = {}
        for each in (each for each in keys if each.where in places):
            name = names[each.model, "validation"]["$ref"].rpartition("/")[2]
            definitions.pop(name, None)
            for key, value in shared["$defs"][name]["properties"].items():
                found[key] = [*(other for other in found.get(key, []) if other != value), value]
        return {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in found.items()}

    def mapping(group: str, key: str, required: list[str], known: Schema) -> Schema:
        """`key` names a plugin. One from a file beside the job may bring any keys."""
        described = {name: value for name, value in known[key].items() if name == "description"}
        return {
            "type": "object",
            "required": required,
            "properties": known
            | {key: described | {"anyOf": [{"enum": [*list_installed(group)]}, _OWN_PLUGIN]}},
            "if": {"required": [key], "properties": {key: _OWN_PLUGIN}},
            "else": {"propertyNames": {"enum": [*known]}},
        }

    job = mapping("kind", "kind", ["kind", "model", "sources"], properties("job", "both"))
    top, text = job["properties"], {"type": "string"}
    top["sources"]["items"] = {
        "anyOf": [text, mapping("source", "use", ["path"], properties("source", "both"))]
    }
    top["augment"]["items"] = {"anyOf": [text, mapping("augmenter", "use", ["use"], properties("augment"))]}
    top["train"] |= mapping("objective", "objective", [], properties("train"))
    top["schedule"]["anyOf"].insert(0, text)
    return {"$schema": _Described.schema_dialect, "title": "Headrace job", **job, "$defs": definitions}
