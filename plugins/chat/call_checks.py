"""Counts the calls that disagree with a conversation's tools. They are trained all the same."""

from functools import lru_cache

import msgspec

from headrace.errors import JobError
from headrace.plugin import Notes
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.json_schema import Schema


class _Function(msgspec.Struct):
    name: str
    parameters: msgspec.Raw = msgspec.Raw(b"null")


class _Tool(msgspec.Struct):
    function: _Function


def count_faulty_calls(conversation: Conversation, notes: Notes) -> None:
    """Count the calls to undeclared tools, and those whose arguments break their tool's schema."""
    calls = [call for message in conversation.messages for call in message.calls]
    if not calls:
        return
    parameters = _index_parameters(conversation.tools)
    for call in calls:
        if call.name not in parameters:
            notes["calls to a tool that is not declared"] += 1
        elif (schema := _compile(parameters[call.name])) is None:
            notes["calls not checked, since their tool's parameters are not a JSON Schema"] += 1
        elif schema.find_fault(msgspec.json.decode(call.arguments)):
            notes["calls whose arguments break their tool's schema"] += 1


@lru_cache(maxsize=64)
def _index_parameters(tools: str) -> dict[str, bytes]:
    """Return the JSON of each tool's parameters, by its name."""
    functions = (tool.function for tool in msgspec.json.decode(tools or "[]", type=list[_Tool]))
    return {function.name: bytes(function.parameters) for function in functions}


@lru_cache(maxsize=1024)
def _compile(parameters: bytes) -> Schema | None:
    try:
        return Schema(msgspec.json.decode(parameters) or {}, "parameters")
    except JobError:
        return None
