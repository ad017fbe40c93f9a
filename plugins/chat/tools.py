"""Parses tool schemas and tool calls. Schemas and arguments stay JSON, so their keys keep their order."""

import json
from typing import Any

import msgspec

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import Call
from headrace.plugins.fields import describe_value, parse_text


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


def parse_tools(value: Any) -> str:
    """Return the value of `Conversation.tools` for a list of tools, or for its JSON text."""
    tools = decode_if_json(value, "tools are not JSON", "`tools`") if value else None
    if not tools:
        return ""
    if not isinstance(tools, list):
        raise Invalid("tools are not a list", f"`tools` is {describe_value(tools)}")
    schemas = [_parse_tool(tool, f"tool {number}") for number, tool in enumerate(tools, 1)]
    return msgspec.json.encode(schemas).decode()


def _parse_tool(tool: Any, where: str) -> dict[str, Any]:
    """Validate one tool, and wrap a bare function schema in OpenAI's format."""
    tool = decode_if_json(tool, "tools are not JSON", where)
    if isinstance(tool, dict) and "function" not in tool:
        tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
    function = tool["function"] if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise Invalid("tool without a name", where)
    parameters = function.get("parameters")
    if not (parameters is None or isinstance(parameters, dict)):
        raise Invalid(
            "tool parameters are not an object", f"{function['name']} has {describe_value(parameters)}"
        )
    return dict(tool)


def parse_calls(value: Any, where: str, notes: Notes) -> tuple[Call, ...]:
    """Parse one call or a list of calls, in OpenAI's format or bare, as values or as JSON text."""
    calls = decode_if_json(value, "call is not JSON", where)
    return tuple(_parse_call(call, where, notes) for call in (calls if isinstance(calls, list) else [calls]))


def _parse_call(call: Any, where: str, notes: Notes) -> Call:
    call = decode_if_json(call, "call is not JSON", where)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise Invalid("call without a name", where)
    arguments = function.get("arguments", function.get("parameters"))
    if arguments in (None, ""):
        notes["calls without arguments, given {}"] += 1
        arguments = {}
    where = f"{where}, call to {function['name']}"
    arguments = decode_if_json(arguments, "arguments are not JSON", where)
    if not isinstance(arguments, dict):
        raise Invalid("arguments are not a JSON object", f"{where}: they are {describe_value(arguments)}")
    return Call(function["name"], msgspec.json.encode(arguments).decode(), parse_text(call.get("id"), where))
