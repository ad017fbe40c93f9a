"""Rewrites items of OpenAI's Responses API as chat messages."""

from typing import Any

from headrace.plugin import Invalid
from headrace.plugins.rollouts.replies import SAMPLING_KEYS

_ITEMS = ("function_call", "function_call_output", "reasoning")


def has_items(listed: Any) -> bool:
    return isinstance(listed, list) and any(
        isinstance(item, dict) and "role" not in item and "type" in item for item in listed
    )


def as_messages(items: Any) -> list[Any]:
    """The reasoning, text and calls that one call to the model gave become one message."""
    if not isinstance(items, list):
        return [{"role": "user", "content": items}]
    messages: list[Any] = []
    reply: dict[str, Any] | None = None
    for number, item in enumerate(items, 1):
        kind = item.get("type", "message") if isinstance(item, dict) else None
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
            reply = None
        elif kind is None or (kind == "message" and item.get("role") != "assistant"):
            messages.append(item)
            reply = None
        elif kind in (*_ITEMS, "message"):
            # Sampled ids stand on the last item of a call.
            if reply is None or any(reply.get(key) for key in ("generation_token_ids", "token_ids")):
                reply = {"role": "assistant", "content": [], "tool_calls": []}
                messages.append(reply)
            _add(reply, item, kind)
        else:
            raise Invalid("unsupported content", f"item {number} has the type {kind!r}")
    return messages


def _add(reply: dict[str, Any], item: dict[str, Any], kind: str) -> None:
    reply |= {key: item[key] for key in (*SAMPLING_KEYS, "weight") if item.get(key) is not None}
    if item.get("status") == "incomplete":
        reply["finish_reason"] = "length"
    if kind == "function_call":
        reply["tool_calls"].append(item | {"id": item.get("call_id")})
        return
    parts = _listed(item.get("content") or (item.get("summary") if kind == "reasoning" else None))
    if kind == "reasoning":
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        reply["content"] += [{"type": "reasoning", "text": text} for text in texts]
        return
    reply["content"] += parts
    reply["tool_calls"] += _listed(item.get("tool_calls"))
    if sampled := [
        each for part in parts if isinstance(part, dict) for each in _listed(part.get("logprobs"))
    ]:
        reply["logprobs"] = [*_listed(reply.get("logprobs")), *sampled]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
