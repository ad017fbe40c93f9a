"""Rewrites the items of OpenAI's Responses API as chat messages."""

from typing import Any

from headrace.plugin import Invalid
from headrace.plugins.chat.signals import ID_KEYS, REASONING_KEYS, SAMPLING_KEYS, WEIGHT_KEYS, read_cut_off
from headrace.plugins.raw import RawObject

_REPLY_TYPES = ("function_call", "reasoning", "message")
_MOVED_KEYS = (*sorted(SAMPLING_KEYS | WEIGHT_KEYS), *REASONING_KEYS)


def has_items(messages: list[Any]) -> bool:
    """Return whether a list has an item that no other format has."""
    return any(
        _is_item(item) and item.get("type") in (*_REPLY_TYPES, "function_call_output") for item in messages
    )


def _is_item(value: Any) -> bool:
    """Return whether it can be an item, and is not another format's message that has a `type` of its own."""
    if not isinstance(value, dict) or "from" in value:
        return False
    return value.get("type") != "function_call" or "name" in value


def to_messages(owner: RawObject, key: str, items: list[Any]) -> list[Any]:
    """Convert the items that were popped from `owner` under `key`.

    The reasoning, text and tool calls that came from one call to the model become one assistant message.
    """
    messages: list[Any] = []
    reply: dict[str, Any] | None = None  # the assistant message that is being assembled
    for number, value in enumerate(items, 1):
        if not _is_item(value):
            messages.append(value)
            reply = None
            continue
        item = owner.open(value, key, "[]")
        item_type = item.get("type", "message")
        item.discard("id")
        if item_type in _REPLY_TYPES and item.get("role", "assistant") == "assistant":
            if reply is None or _is_complete(reply, item):
                reply = {"role": "assistant", "content": [], "tool_calls": []}
                messages.append(reply)
            _add_item(reply, item, item_type)
            continue
        if item_type == "function_call_output":
            item.update(role="tool", tool_call_id=item.pop("call_id", None), content=item.pop("output", None))
        elif item_type != "message":
            raise Invalid("unsupported content", f"item {number} has the type {item_type!r}")
        item.discard("type")
        messages.append(item)
        reply = None
    return messages


def _is_complete(reply: dict[str, Any], next_item: RawObject) -> bool:
    """Sampled ids stand on the last item of a call to the model, and a reply has only one weight."""
    is_text = next_item.get("type", "message") == "message"
    has_text = any(
        isinstance(part, str) or part.get("type") != "reasoning"
        for part in reply["content"]
        if isinstance(part, str | dict)
    )
    keys = WEIGHT_KEYS if is_text and has_text else WEIGHT_KEYS & reply.keys() & next_item.keys()
    return any(map(reply.get, ID_KEYS)) or any(reply.get(key) != next_item.get(key) for key in keys)


def _add_item(reply: dict[str, Any], item: RawObject, item_type: str) -> None:
    """Move an item's content, tool calls and sampling values to the assistant message `reply`."""
    if read_cut_off(item):
        reply["finish_reason"] = "length"
    reply |= {key: item.pop(key) for key in _MOVED_KEYS if item.find([key])}
    if item_type == "function_call":
        reply["tool_calls"].append(item)
    elif item_type == "reasoning":
        reply["content"].append(item)
    else:
        item.discard("type", "role")
        reply["tool_calls"] += item.pop_objects("tool_calls")
        if not isinstance(item.get("content"), list):
            reply["content"].append(item.pop_text("content"))
            return
        for part in item.pop("content"):
            part = item.open(part, "content", "[]") if isinstance(part, dict) else part
            reply["content"].append(part)
            if isinstance(part, dict) and isinstance(part.get("logprobs"), list):
                earlier = reply.get("logprobs")
                reply["logprobs"] = [*(earlier if isinstance(earlier, list) else ()), *part.pop("logprobs")]
        if not reply.get("logprobs"):
            reply.pop("logprobs", None)
