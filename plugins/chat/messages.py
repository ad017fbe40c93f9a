"""Reads a list of messages, in OpenAI's, Mistral's or ShareGPT's form."""

from typing import Any

import msgspec

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import IMAGE, Call, Image, Message, Role
from headrace.plugins.chat.placeholders import source_of
from headrace.plugins.chat.tools import from_json, parse_calls
from headrace.plugins.fields import describe, flag_of, keys_of, plain_key, text_of, with_plain_keys

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALLING_ROLES}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TRAINED_KEYS = ("train", "training", "loss")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text")


def parse_messages(value: Any, key: str, notes: Notes) -> list[Message]:
    if type(value) is list:
        try:  # most have only a usual role and a text
            plain = [
                Message(_PLAIN_ROLES[raw["role"]], raw["content"] + "") for raw in value if len(raw) == 2
            ]
        except (KeyError, TypeError):
            plain = []
        if len(plain) == len(value):
            return plain
    return [message for message, _ in read_messages(value, key, notes)]


def read_messages(value: Any, key: str, notes: Notes) -> list[tuple[Message, dict[str, Any]]]:
    """Each message, with the object that it was read from."""
    listed = from_json(value, "messages are not JSON", f"`{key}`")
    if not isinstance(listed, list):
        raise Invalid("messages are not a list", f"`{key}` is {describe(listed)}")
    messages: list[tuple[Message, dict[str, Any]]] = []
    for number, raw in enumerate(listed, 1):
        raw = with_plain_keys(raw) if isinstance(raw, dict) else raw
        message, only_calls = _message(raw, f"message {number}", notes)
        if only_calls and messages and messages[-1][0].role == "assistant":
            if message.weight != messages[-1][0].weight:
                raise Invalid(
                    "bad weight", f"messages {number - 1} and {number} are one reply, with two weights"
                )
            messages[-1][0].calls += message.calls  # ShareGPT writes one turn's text and calls apart
        else:
            messages.append((message, raw))
    return messages


def _message(raw: Any, where: str, notes: Notes) -> tuple[Message, bool]:
    if not isinstance(raw, dict):
        raise Invalid("message is not an object", f"{where} is {describe(raw)}")
    given = raw.get("role") or raw.get("from")
    name = plain_key(given) if isinstance(given, str) else ""
    if name not in _ROLES:
        raise Invalid(
            "unknown role", f"{where} has the role {given!r}" if given else f"{where}: {keys_of(raw)}"
        )
    content = raw["content"] if "content" in raw else raw.get("value")
    if len(raw) == 2 and isinstance(content, str) and name not in _CALLING_ROLES:
        return Message(_ROLES[name], content), False

    if raw.get("audio"):
        raise Invalid("unsupported content", f"{where} has audio")
    message = Message(_ROLES[name], weight=_weight(raw.get("weight"), where))
    if any(raw.get(key) == 0 or flag_of(raw.get(key)) is False for key in _TRAINED_KEYS):
        message.weight = 0.0
    if name in _CALLING_ROLES:
        message.calls = parse_calls(content, where, notes)
    elif message.role == "tool" and _is_structured(content):
        message.content = _as_json(content)
    elif isinstance(content, list):
        _add_parts(message, content, where, notes)
    else:
        message.content = text_of(raw.get("refusal") if content is None else content, f"{where}'s content")
    message.name = text_of(raw.get("name"), f"{where}'s name")
    message.call_id = text_of(raw.get("tool_call_id"), f"{where}'s tool_call_id")
    message.reasoning += text_of(
        next(filter(None, map(raw.get, _REASONING_KEYS)), None), f"{where}'s reasoning"
    )
    if calls := raw.get("tool_calls") or raw.get("function_call"):
        message.calls += parse_calls(calls, where, notes)
    if message.role != "assistant" and (message.calls or message.reasoning):
        raise Invalid("calls or reasoning outside a reply", f"{where} has the role {given!r}")
    return message, name in _CALLING_ROLES


def _is_structured(content: Any) -> bool:
    """Whether a tool's result is data, and not text or a list of typed parts."""
    if isinstance(content, list):
        kinds = (*_TEXT_PARTS, *_IMAGE_PARTS)
        return not content or not all(
            isinstance(part, dict) and part.get("type") in kinds for part in content
        )
    return isinstance(content, dict | bool)


def _as_json(content: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(content), indent=0).decode()


def _add_parts(message: Message, parts: list[Any], where: str, notes: Notes) -> None:
    calls: list[Call] = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        part = with_plain_keys(part) if isinstance(part, dict) else part
        if not isinstance(part, dict):
            raise Invalid("unsupported content", f"{where} has a part that is {describe(part)}")
        kind = str(part.get("type", "text"))
        value = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if kind in (*_TEXT_PARTS, "refusal") and value is not None:
            message.content += text_of(value, f"a part of {where}")
        elif kind in _REASONING_KEYS and value is not None:
            message.reasoning += text_of(value, f"a part of {where}")
        elif kind in _IMAGE_PARTS and message.role != "assistant":
            message.content += IMAGE
            message.images += (Image(source_of(part)),)
        elif kind == "tool_call":
            calls += parse_calls(value or part, where, notes)
        else:
            raise Invalid("unsupported content", f"{where} has a part of type {kind!r} that holds no text")
    message.calls = tuple(calls)


def _weight(value: Any, where: str) -> float:
    if value is None:
        return 1.0
    if isinstance(value, str) and value.strip().replace(".", "", 1).isdecimal():
        value = float(value)
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise Invalid("bad weight", f"{where} has the weight {value!r}, not a number from 0 up")
    return float(value)
