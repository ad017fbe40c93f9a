"""LangChain's messages, as `messages_to_dict`, `dumpd` and `model_dump` write them."""

from headrace.plugin import Invalid
from headrace.plugins.chat.signals import read_cut_off
from headrace.plugins.raw import RawObject

_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_EXTRA_KEYS = ("reasoning_content", "reasoning", "tool_calls", "function_call", "refusal")


def open_message(raw: RawObject, where: str) -> RawObject | None:
    """Return the message with OpenAI's keys, or None if it is not LangChain's."""
    name = raw.get("type")
    if name == "constructor" and isinstance(raw.get("id"), list) and raw["id"]:
        name = raw["id"][-1]
    name = str(name).removesuffix("Chunk").removesuffix("Message").lower()
    if name not in _TYPES or (name != "chat" and (raw.get("role") or raw.get("from"))):
        return None
    raw.discard("type", "lc", "id")
    key = raw.find(("data", "kwargs"))
    message = raw.pop_object(key) if key else raw
    message.discard("type", "id", "tool_call_chunks")
    message.discard_empty("invalid_tool_calls", "tool_calls", "usage_metadata", "artifact", "example")
    if "invalid_tool_calls" in message:
        raise Invalid("arguments are not JSON", f"{where} has `invalid_tool_calls`")
    if name != "chat":  # which has a role of its own
        message["role"] = name

    extras = message.pop_object("additional_kwargs")
    for key in _EXTRA_KEYS:  # the provider's own form, of which a key of the message is the parsed copy
        value = extras.pop(key, None)
        if value and key not in message:
            message[key] = [value] if key == "reasoning" and isinstance(value, dict) else value
    metadata = message.pop_object("response_metadata")
    if read_cut_off(metadata):
        message["truncated"] = True
    return message
