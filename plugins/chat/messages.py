"""Parses a list of messages in OpenAI's, Mistral's or ShareGPT's format."""

from typing import Any

import msgspec

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import IMAGE, Call, Image, Message, Role
from headrace.plugins.chat.placeholders import parse_image_source
from headrace.plugins.chat.tools import decode_if_json, parse_calls
from headrace.plugins.fields import (
    describe_keys,
    describe_value,
    parse_bool,
    parse_text,
    snake_case_keys,
    to_snake_case,
)

_TOOL_CALL_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_TOOL_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _TOOL_CALL_ROLES}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRAIN_FLAG_KEYS = ("train", "training", "loss")
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")


def parse_messages(value: Any, key: str, notes: Notes) -> list[Message]:
    """Parse a list of messages, or its JSON text. `key` names the record's key in errors."""
    if type(value) is list:
        # A fast path for messages with only a known role and a text. `+ ""` raises for any other content.
        try:
            messages = [
                Message(_PLAIN_ROLES[raw["role"]], raw["content"] + "") for raw in value if len(raw) == 2
            ]
        except (KeyError, TypeError):
            messages = []
        if len(messages) == len(value):
            return messages
    return [message for message, _ in read_messages(value, key, notes)]


def read_messages(value: Any, key: str, notes: Notes) -> list[tuple[Message, dict[str, Any]]]:
    """Parse messages as `parse_messages` does, and return each with the raw object that it came from.

    ShareGPT writes the text and the calls of one reply as two messages, which are merged here.
    """
    raw_messages = decode_if_json(value, "messages are not JSON", f"`{key}`")
    if not isinstance(raw_messages, list):
        raise Invalid("messages are not a list", f"`{key}` is {describe_value(raw_messages)}")
    messages: list[tuple[Message, dict[str, Any]]] = []
    for number, raw in enumerate(raw_messages, 1):
        raw = snake_case_keys(raw) if isinstance(raw, dict) else raw
        message, has_call_role = _parse_message(raw, f"message {number}", notes)
        if has_call_role and messages and messages[-1][0].role == "assistant":
            if message.weight != messages[-1][0].weight:
                raise Invalid(
                    "bad weight", f"messages {number - 1} and {number} are one reply, with two weights"
                )
            messages[-1][0].calls += message.calls
        else:
            messages.append((message, raw))
    return messages


def _parse_message(raw: Any, where: str, notes: Notes) -> tuple[Message, bool]:
    """Return the message, and whether its raw role is one whose content is tool calls."""
    if not isinstance(raw, dict):
        raise Invalid("message is not an object", f"{where} is {describe_value(raw)}")
    raw_role = raw.get("role") or raw.get("from")
    role = to_snake_case(raw_role) if isinstance(raw_role, str) else ""
    if role not in _ROLES:
        raise Invalid(
            "unknown role",
            f"{where} has the role {raw_role!r}" if raw_role else f"{where}: {describe_keys(raw)}",
        )
    content = raw["content"] if "content" in raw else raw.get("value")
    if len(raw) == 2 and isinstance(content, str) and role not in _TOOL_CALL_ROLES:
        return Message(_ROLES[role], content), False

    if raw.get("audio"):
        raise Invalid("unsupported content", f"{where} has audio")
    message = Message(_ROLES[role], weight=_parse_weight(raw.get("weight"), where))
    for key in _TRAIN_FLAG_KEYS:
        if key in raw and (raw[key] == 0 or parse_bool(raw[key]) is False):
            message.weight = 0.0
    if role in _TOOL_CALL_ROLES:
        message.calls = parse_calls(content, where, notes)
    elif message.role == "tool" and _is_structured(content):
        message.content = _to_json(content)
    elif isinstance(content, list):
        _add_content_parts(message, content, where, notes)
    else:
        message.content = parse_text(raw.get("refusal") if content is None else content, f"{where}'s content")
    message.name = parse_text(raw.get("name"), f"{where}'s name")
    message.call_id = parse_text(raw.get("tool_call_id"), f"{where}'s tool_call_id")
    for key in _REASONING_KEYS:
        if reasoning := raw.get(key):
            message.reasoning += parse_text(reasoning, f"{where}'s reasoning")
            break
    if calls := raw.get("tool_calls") or raw.get("function_call"):
        message.calls += parse_calls(calls, where, notes)
    if message.role != "assistant" and (message.calls or message.reasoning):
        raise Invalid("calls or reasoning outside a reply", f"{where} has the role {raw_role!r}")
    return message, role in _TOOL_CALL_ROLES


def _is_structured(content: Any) -> bool:
    """Return whether a tool's result is structured data, as opposed to text or a list of content parts."""
    if isinstance(content, list):
        part_types = (*_TEXT_PART_TYPES, *_IMAGE_PART_TYPES)
        return not content or not all(
            isinstance(part, dict) and part.get("type") in part_types for part in content
        )
    return isinstance(content, dict | bool)


def _to_json(content: Any) -> str:
    """Return JSON on one line, with a space after each comma and colon."""
    return msgspec.json.format(msgspec.json.encode(content), indent=0).decode()


def _add_content_parts(message: Message, parts: list[Any], where: str, notes: Notes) -> None:
    """Add a list of content parts (text, reasoning, images and tool calls) to `message`."""
    calls: list[Call] = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        part = snake_case_keys(part) if isinstance(part, dict) else part
        if not isinstance(part, dict):
            raise Invalid("unsupported content", f"{where} has a part that is {describe_value(part)}")
        part_type = str(part.get("type", "text"))
        value = next((part[key] for key in ("text", "value", part_type) if part.get(key) is not None), None)
        if part_type in (*_TEXT_PART_TYPES, "refusal") and value is not None:
            message.content += parse_text(value, f"a part of {where}")
        elif part_type in _REASONING_KEYS and value is not None:
            message.reasoning += parse_text(value, f"a part of {where}")
        elif part_type in _IMAGE_PART_TYPES and message.role != "assistant":
            message.content += IMAGE
            message.images += (Image(parse_image_source(part)),)
        elif part_type == "tool_call":
            calls += parse_calls(value or part, where, notes)
        else:
            raise Invalid(
                "unsupported content", f"{where} has a part of type {part_type!r} that holds no text"
            )
    message.calls = tuple(calls)


def _parse_weight(value: Any, where: str) -> float:
    """Return a message's loss weight, which is 1 by default. A table's cell may hold it as text."""
    if value is None:
        return 1.0
    if isinstance(value, str) and value.strip().replace(".", "", 1).isdecimal():
        value = float(value)
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise Invalid("bad weight", f"{where} has the weight {value!r}, not a number from 0 up")
    return float(value)
