"""Rewrites the items of OpenAI's Responses API as raw chat messages."""

from typing import Any

from headrace.plugin import Invalid
from headrace.plugins.rollouts.replies import SAMPLING_KEYS

_ASSISTANT_ITEM_TYPES = ("function_call", "reasoning", "message")


def has_items(messages: Any) -> bool:
    """Return whether this is a list with a Responses API item: an object with a `type` and no `role`."""
    return isinstance(messages, list) and any(
        isinstance(item, dict) and "role" not in item and "type" in item for item in messages
    )


def to_messages(items: Any) -> list[Any]:
    """Convert a list of items to chat messages. Anything other than a list becomes one user message.

    The reasoning, text and tool calls that came from one call to the model become one assistant message.
    """
    if not isinstance(items, list):
        return [{"role": "user", "content": items}]
    messages: list[Any] = []
    reply: dict[str, Any] | None = None  # the assistant message that is being assembled
    for number, item in enumerate(items, 1):
        item_type = item.get("type", "message") if isinstance(item, dict) else None
        if item_type == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
            reply = None
        elif item_type is None or (item_type == "message" and item.get("role") != "assistant"):
            messages.append(item)
            reply = None
        elif item_type in _ASSISTANT_ITEM_TYPES:
            # Sampled ids stand on the last item of a call, so a reply that has them is complete.
            if reply is None or any(reply.get(key) for key in ("generation_token_ids", "token_ids")):
                reply = {"role": "assistant", "content": [], "tool_calls": []}
                messages.append(reply)
            _add_item(reply, item, item_type)
        else:
            raise Invalid("unsupported content", f"item {number} has the type {item_type!r}")
    return messages


def _add_item(reply: dict[str, Any], item: dict[str, Any], item_type: str) -> None:
    """Add an item's content, tool calls and sampling values to the assistant message `reply`."""
    reply |= {key: item[key] for key in (*SAMPLING_KEYS, "weight") if item.get(key) is not None}
    if item.get("status") == "incomplete":
        reply["finish_reason"] = "length"
    if item_type == "function_call":
        reply["tool_calls"].append(item | {"id": item.get("call_id")})
    elif item_type == "reasoning":
        for part in _as_list(item.get("content") or item.get("summary")):
            text = part.get("text") if isinstance(part, dict) else part
            reply["content"].append({"type": "reasoning", "text": text})
    else:
        parts = _as_list(item.get("content") or None)
        reply["content"] += parts
        reply["tool_calls"] += _as_list(item.get("tool_calls"))
        logprobs = [
            entry for part in parts if isinstance(part, dict) for entry in _as_list(part.get("logprobs"))
        ]
        if logprobs:
            reply["logprobs"] = [*_as_list(reply.get("logprobs")), *logprobs]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
