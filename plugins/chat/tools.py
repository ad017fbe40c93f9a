"""Parses tool schemas and tool calls. Schemas and arguments stay JSON, so their keys keep their order."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import Call
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_value, parse_text
from headrace.strings.literals import decode_cell

_FUNCTION_KEYS = {"name", "description", "parameters", "strict"}
_FUNCTION_TYPES = (None, "function", "custom")
_BUILT_IN_TOOLS = {  # Gemini's and Bedrock's, which have no `type`
    *("google_search", "google_search_retrieval", "google_maps", "code_execution", "url_context"),
    *("retrieval", "file_search", "computer_use", "system_tool", "cache_point"),
}


def decode_if_json(value: Any, reason: str, where: str) -> Any:
    """Decode a string as JSON, or raise `Invalid` with `reason`. Return any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value)
    except ValueError:
        pass
    # Decode again for the standard library's error message. It accepts a few values that `msgspec` rejects.
    try:
        json.loads(value)
    except json.JSONDecodeError as error:
        raise Invalid(reason, f"{where}: {error.msg.removesuffix(' at')} at character {error.pos}") from None
    except ValueError:
        pass
    raise Invalid(reason, f"{where}: it holds NaN, a number out of range or half a surrogate pair")


def decode_structure(value: Any, reason: str, where: str) -> Any:
    """Decode a list or an object as `decode_if_json` does, and also as pandas writes one into a cell."""
    return decode_if_json(decode_cell(value), reason, where)


def read_tools(record: RawObject, key: str, notes: Notes) -> str:
    """Pop a list of tools in any vendor's form, and return it as the value of `Conversation.tools`."""
    tools = record.pop(key, None)
    if not tools:
        return ""
    # Most records of a source share their tools, so the usual list is checked only once.
    with suppress(TypeError, ValueError):  # it holds a value that JSON has no form for
        if usual := _read_usual_tools(
            tools.encode() if isinstance(tools, str) else msgspec.json.encode(tools)
        ):
            return usual
    tools = decode_structure(tools, "tools are not JSON", f"`{record.spell(key)}`") or []
    if not isinstance(tools, list):
        raise Invalid("tools are not a list", f"`{record.spell(key)}` is {describe_value(tools)}")
    schemas = []
    for number, tool in enumerate(tools, 1):
        tool = decode_if_json(tool, "tools are not JSON", f"tool {number}")
        if not isinstance(tool, dict):
            raise Invalid("tool without a name", f"tool {number}")
        schemas += [
            _check_tool(each, f"tool {number}") for each in _read_tool(record.open(tool, key, "[]"), notes)
        ]
    return msgspec.json.encode(schemas).decode() if schemas else ""


@lru_cache(maxsize=64)
def _read_usual_tools(text: bytes) -> str | None:
    """Return `Conversation.tools` for valid functions that have only OpenAI's keys, and else None."""
    try:
        tools = msgspec.json.decode(text)
        for number, tool in enumerate(tools):
            if "function" not in tool and tool.get("type") in _FUNCTION_TYPES:
                function = {key: value for key, value in tool.items() if key != "type"}
                tool = tools[number] = {"type": "function", "function": function}
            if len(tool) != 2 or "type" not in tool or not tool["function"].keys() <= _FUNCTION_KEYS:
                return None
            _check_tool(tool, "")
    except (Invalid, ValueError, TypeError, AttributeError, KeyError):
        return None
    return msgspec.json.encode(tools).decode() if tools else None


def _read_tool(tool: RawObject, notes: Notes) -> list[dict[str, Any]]:
    """Return the functions that one entry of a list of tools declares, in OpenAI's format."""
    if "function_declarations" in tool:  # Gemini
        functions = list(map(_read_gemini_function, tool.pop_objects("function_declarations")))
    elif "tool_spec" in tool:  # Bedrock
        functions = [_read_function(tool.pop_object("tool_spec"))]
    elif isinstance(tool.get("function"), dict):
        tool.discard("type")
        others = {key: value for key, value in tool.source.items() if key != "cache_control"}
        return [others | {"function": _read_function(tool.pop_object("function"))}]
    elif "name" not in tool and (tool.get("type", "function") != "function" or tool.keys() & _BUILT_IN_TOOLS):
        tool.discard("type")
        notes["a vendor's built-in tools, which have no schema, left out"] += "cache_point" not in tool
        return []
    else:
        if tool.get("type") in _FUNCTION_TYPES:  # any other stays unread, since it implies a schema
            tool.discard("type")
        functions = [_read_function(tool)]
    return [{"type": "function", "function": function} for function in functions]


def _read_function(function: RawObject) -> dict[str, Any]:
    """Return a function's declaration. Unknown keys go to the template, but stay unread: it may omit them."""
    declaration = {
        key: value for key, value in function.source.items() if key not in ("type", "cache_control")
    }
    function.discard_empty("parameters")
    key = function.find(("parameters", "input_schema", "parameters_json_schema"))
    if key not in (None, "parameters"):
        schema = function.pop(key)
        if isinstance(schema, dict) and "json" in schema:  # Bedrock
            schema = function.open(schema, key).pop("json")
        del declaration[function.spell(key)]
        # Templates print the keys in their order, which is to be the same for every vendor.
        first = {name: declaration[name] for name in ("name", "description") if name in declaration}
        declaration = first | declaration | {"parameters": decode_cell(schema)}
    for name in _FUNCTION_KEYS:
        function.pop(name, None)
    return declaration


def _read_gemini_function(function: RawObject) -> dict[str, Any]:
    """Return a declaration without the nulls that Gemini's SDK writes for every key that is not set."""
    has_own_schema = isinstance(function.get("parameters"), dict)
    declaration = {key: value for key, value in _read_function(function).items() if value is not None}
    if has_own_schema:
        declaration["parameters"] = _to_json_schema(declaration["parameters"])
    return declaration


def _to_json_schema(schema: Any) -> Any:
    """Return Gemini's `Schema`, which has `STRING` and may have `any_of`, as JSON Schema spells it."""
    if not isinstance(schema, dict):
        return list(map(_to_json_schema, schema)) if isinstance(schema, list) else schema
    converted: dict[str, Any] = {}
    for key, value in schema.items():
        name = re.sub(r"_([a-z])", lambda match: match[1].upper(), key)
        if name == "type" and isinstance(value, str):
            converted[name] = value.lower()
        elif name in ("properties", "defs", "$defs") and isinstance(value, dict):
            converted[name] = {each: _to_json_schema(item) for each, item in value.items()}
        elif value is not None:
            converted[name] = (
                _to_json_schema(value) if name in ("items", "anyOf", "additionalProperties") else value
            )
    return converted


def _check_tool(tool: dict[str, Any], where: str) -> dict[str, Any]:
    function = tool["function"]
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise Invalid("tool without a name", where)
    parameters = function.get("parameters")
    if not (parameters is None or isinstance(parameters, dict)):
        raise Invalid(
            "tool parameters are not an object", f"{function['name']} has {describe_value(parameters)}"
        )
    return tool


def read_calls(owner: RawObject, key: str, where: str, notes: Notes) -> tuple[Call, ...]:
    """Pop one call or a list of calls, in OpenAI's format or bare, as values or as JSON text."""
    value = decode_if_json(owner.pop(key, None), "call is not JSON", where)
    suffix = "[]" if isinstance(value, list) else ""
    calls = []
    for call in value if suffix else [value]:
        call = decode_if_json(call, "call is not JSON", where)
        if not isinstance(call, dict):
            raise Invalid("call without a name", where)
        calls.append(read_call(owner.open(call, key, suffix), where, notes))
    return tuple(calls)


def read_usual_call(call: Any) -> Call | None:
    """Return a call that has exactly OpenAI's keys and is valid, or else None. It spares tracking them."""
    try:
        function = call["function"]
        if len(call) == 3 and "type" in call and len(function) == 2 and function["name"]:
            arguments = function["arguments"]
            arguments = msgspec.json.decode(arguments) if type(arguments) is str else arguments
            if type(arguments) is dict:  # `+ ""` raises for anything but a text
                return Call(function["name"] + "", msgspec.json.encode(arguments).decode(), call["id"] + "")
    except (KeyError, TypeError, ValueError):
        pass
    return None


def read_call(call: RawObject, where: str, notes: Notes) -> Call:
    """Pop the id, name and arguments of a call, in any vendor's spelling."""
    if call.get("type") == "custom" and "custom" in call:
        raise Invalid("unsupported content", f"{where} calls a custom tool, whose input is free text")
    call.discard("type", "index")
    call_id = parse_text(call.pop_first(("call_id", "tool_use_id", "id")), where)
    call.discard("id")
    function = call.pop_object("function") if isinstance(call.get("function"), dict) else call
    name = function.pop("name", None)
    if not (isinstance(name, str) and name):
        raise Invalid("call without a name", where)
    arguments = function.pop_first(("arguments", "parameters", "args", "input"))
    if arguments in (None, ""):
        notes["calls without arguments, given {}"] += 1
        arguments = {}
    where = f"{where}, call to {name}"
    arguments = decode_if_json(arguments, "arguments are not JSON", where)
    if not isinstance(arguments, dict):
        raise Invalid("arguments are not a JSON object", f"{where}: they are {describe_value(arguments)}")
    return Call(name, msgspec.json.encode(arguments).decode(), call_id)
