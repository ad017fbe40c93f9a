"""Rewrites the items of OpenAI's Responses API as chat messages."""

from typing import Any

from headrace.plugin import Invalid
from headrace.plugins.chat.signals import WEIGHT_KEYS, read_cut_off
from headrace.plugins.raw import RawObject

_REPLY_TYPES = ("function_call", "reasoning", "message")
_ID_KEYS = ("token_ids", "generation_token_ids")
_SAMPLING_KEYS = (
    "advantage",
    "score",
    "tokens",
    "logprobs",
    "generation_log_probs",
    "step",
    "created_at_step",
)


def has_items(messages: list[Any]) -> bool:
    """Return whether a list has an item that no other format has."""
    return any(
        isinstance(item, dict) and item.get("type") in (*_REPLY_TYPES, "function_call_output")
        for item in messages
    )


def to_messages(owner: RawObject, key: str, items: list[Any]) -> list[Any]:
    """Convert the items that were popped from `owner` under `key`.

    The reasoning, text and tool calls that came from one call to the model become one assistant message.
    """
    messages: list[Any] = []
    reply: dict[str, Any] | None = None  # the assistant message that is being assembled
    for number, value in enumerate(items, 1):
        if not isinstance(value, dict):
            messages.append(value)
            continue
        item = owner.open(value, key, "[]")
        item_type = item.get("type", "message")
        item.discard("id")
        if item_type in _REPLY_TYPES and item.get("role", "assistant") == "assistant":
            # Sampled ids stand on the last item of a call, so a reply that has them is complete.
            if reply is None or any(map(reply.get, _ID_KEYS)):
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


def _add_item(reply: dict[str, Any], item: RawObject, item_type: str) -> None:
    """Move an item's content, tool calls and sampling values to the assistant message `reply`."""
    if read_cut_off(item):
        reply["finish_reason"] = "length"
    reply |= {key: item.pop(key) for key in (*_ID_KEYS, *_SAMPLING_KEYS, *WEIGHT_KEYS) if item.find([key])}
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
