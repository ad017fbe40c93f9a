"""Reads a list of messages. Each is recognised by itself, so one list may mix several vendors' forms."""

import re
from typing import Any, cast

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat import trees
from headrace.plugins.chat.content import COMMON_PARTS, MessageBuilder, PartReader, join_texts
from headrace.plugins.chat.conversation import Call, Message, Role
from headrace.plugins.chat.signals import REASONING_KEYS, read_cut_off, read_weight
from headrace.plugins.chat.tools import decode_structure, read_calls, read_usual_call
from headrace.plugins.chat.vendors import anthropic, bedrock, gemini, langchain, opentelemetry, responses
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_keys, describe_value
from headrace.strings.keys import to_snake_case
from headrace.strings.literals import decode_cell

Parsed = tuple[Message, RawObject | None]
"""A message, and what is left of its raw object. That is None if it had only the usual keys."""

CUT_OFF = "replies that a limit or a filter cut off, not trained"

_TOOL_CALL_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", *_TOOL_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_PLAIN_ROLES = {name: role for name, role in _ROLES.items() if name not in _TOOL_CALL_ROLES}
_CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
_NAMES_ROLE = re.compile(
    r"""\s*[\[{](?=.*?["'](role|from)["']\s*:\s*["'](?i:system|user|human|assistant|gpt|ai|model)["']"""
    r"""|.*?["']type["']\s*:\s*["'](system|human|ai)["'])""",
    re.DOTALL,
)
_BODY_KEYS = frozenset({"content", "value", "parts", "data", "tool_calls", "function_call"})
_CALL_KEYS = ("tool_calls", "function_call")
_RARE_KEYS = frozenset({*REASONING_KEYS, *_CONTENT_KEYS, "audio", "annotations", "function_call"})


def _by_shape(typed: PartReader, keyed: PartReader, key: str) -> PartReader:
    """Return the reader for a name that is a `type` in one format, and the key of an object in another."""
    return lambda part, builder: (keyed if isinstance(part.get(key), dict) else typed)(part, builder)


_TYPED_PARTS = COMMON_PARTS | anthropic.PARTS | opentelemetry.PARTS
_PART_READERS = _TYPED_PARTS | {
    name: _by_shape(_TYPED_PARTS[name], reader, name) if name in _TYPED_PARTS else reader
    for name, reader in (bedrock.PARTS | gemini.PARTS).items()
}


def holds_messages(value: Any) -> bool:
    """Return whether a prompt or an answer is a list of messages, which a table's cell holds as text."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return isinstance(value, list)
    if not _NAMES_ROLE.match(value):
        return False
    items = decode_cell(value)
    if isinstance(items, str):  # such as a list that was cut short, which reading it will report
        return bool(re.match(r"\s*\[\s*\{", value))
    return _has_body(items[0])


def holds_one_message(value: Any) -> bool:
    """Return whether an answer is a message, which a table's cell holds as text."""
    if not (isinstance(value, str) and value.lstrip().startswith("{")):
        return isinstance(value, dict)
    message: Any = decode_cell(value) if _NAMES_ROLE.match(value) else None
    return _has_body(message) and _ROLES.get(_peek_role(message)) == "assistant"


def _has_body(value: Any) -> bool:
    """Tell a message from an object of an answer that only has a role, such as a row of a table of users."""
    if not isinstance(value, dict):
        return False
    return not _BODY_KEYS.isdisjoint(value) or (
        "text" in value and not value.keys().isdisjoint(("role", "from"))
    )


def parse_messages(owner: RawObject, key: str, notes: Notes) -> list[Message]:
    """Pop a list of messages, or its text, for supervised training. A cut-off reply gets weight 0."""
    values = owner.get(key)
    if type(values) is list:
        messages = list(map(_read_usual_message, values))
        if all(messages):
            del owner[key]
            return cast(list[Message], messages)
    return mask_cut_off(read_messages(owner, key, notes), notes)


def _read_usual_message(raw: Any) -> Message | None:
    """Return a valid message that has exactly OpenAI's or ShareGPT's keys, or else None.

    Nearly all have, and this spares tracking their keys. `+ ""` raises for anything but a text.
    """
    try:
        if type(raw) is not dict:
            return None
        if len(raw) == 2:
            if "role" in raw:
                return Message(_PLAIN_ROLES[raw["role"]], raw["content"] + "")
            return Message(_PLAIN_ROLES[raw["from"]], raw["value"] + "")
        if raw["role"] == "tool" and len(raw) == 3 + ("name" in raw):
            return Message(
                "tool", raw["content"] + "", call_id=raw["tool_call_id"] + "", name=raw.get("name", "") + ""
            )
        if raw["role"] == "assistant" and len(raw) == 3 and type(raw["tool_calls"]) is list:
            calls, content = tuple(map(read_usual_call, raw["tool_calls"])), raw["content"]
            if all(calls):
                return Message(
                    "assistant", "" if content is None else content + "", calls=cast(tuple[Call, ...], calls)
                )
    except (KeyError, TypeError):
        pass
    return None


def mask_cut_off(parsed: list[Parsed], notes: Notes) -> list[Message]:
    """Return the messages. A reply that was cut off gets weight 0, as it would teach the model to stop."""
    for message, raw in parsed:
        if raw and read_cut_off(raw) and message.is_trained:
            notes[CUT_OFF] += 1
            message.weight = 0.0
    return [message for message, _ in parsed]


def read_messages(owner: RawObject, key: str, notes: Notes) -> list[Parsed]:
    """Pop a list of messages, or its text. Of a tree, only the current branch is read."""
    label = f"`{owner.spell(key)}`" if type(owner.get(key)) is not list else ""
    values = decode_structure(owner.pop(key, None), "messages are not JSON", label)
    suffix = "[]"
    if (
        isinstance(values, list)
        and len(values) == 1
        and isinstance(values[0], list)
        and values[0]
        and isinstance(values[0][0], dict)
    ):
        values, suffix = values[0], "[][]"  # LangChain traces a batch of one conversation
    if trees.is_tree(values):
        values = trees.follow_current_branch(owner, key, values, notes)
    if not isinstance(values, list):
        raise Invalid("messages are not a list", f"{label} is {describe_value(values)}")
    if responses.has_items(values):
        values = responses.to_messages(owner, key, values)
    return read_message_list(owner, key, values, notes, suffix)


def read_message_list(
    owner: RawObject, key: str, values: list[Any], notes: Notes, suffix: str = "[]"
) -> list[Parsed]:
    """Read the messages that were popped from `owner` under `key`.

    ShareGPT writes the text and the calls of one reply as two messages, which are merged here.
    """
    parsed: list[Parsed] = []
    for number, value in enumerate(values, 1):
        if isinstance(value, list) and len(value) == 2:  # LangChain's (role, content)
            value = {"role": value[0], "content": value[1]}
        if not isinstance(value, dict):
            raise Invalid("message is not an object", f"message {number} is {describe_value(value)}")
        if message := _read_usual_message(value):
            parsed.append((message, None))
            continue
        raw = owner.open(value, key, suffix)
        has_call_role = _peek_role(raw) in _TOOL_CALL_ROLES
        new = read_message(raw, f"message {number}", notes)
        if has_call_role and parsed and parsed[-1][0].role == "assistant":
            reply, calls = parsed[-1][0], new[0][0]
            if calls.weight != reply.weight:
                raise Invalid(
                    "bad weight", f"messages {number - 1} and {number} are one reply, with two weights"
                )
            reply.calls += calls.calls
            reply.reasoning = join_texts(reply.reasoning, calls.reasoning)
        else:
            parsed += new
    return parsed


def read_message(raw: RawObject, where: str, notes: Notes) -> list[Parsed]:
    """Read one raw message. The tool results among its parts come first, each as a message of its own."""
    if "type" in raw:
        raw = langchain.open_message(raw, where) or raw
    role = _peek_role(raw)
    raw_role = raw.pop_first(("role", "from", "sender"))
    if role not in _ROLES:
        detail = f"{where} has the role {raw_role!r}" if raw_role else f"{where}: {describe_keys(raw.source)}"
        raise Invalid("unknown role", detail)
    message = Message(_ROLES[role])
    if (weight := read_weight(raw, where)) is not None:
        message.weight = weight
        notes["messages that are marked for training and are no reply, not trained"] += (
            weight > 0 and message.role != "assistant"
        )
    builder = MessageBuilder(message, _PART_READERS, where, notes)
    key = "content" if raw.get("content") is not None else raw.find(_CONTENT_KEYS) or "content"
    if role in _TOOL_CALL_ROLES:
        message.calls = read_calls(raw, key, where, notes)
    elif type(raw.get(key)) is str:
        message.content = raw.pop(key)
    elif key == "parts" and isinstance(raw[key], list):
        builder.is_streamed = message.role == "assistant"
        builder.read_parts(raw, key, raw.pop(key))
    else:
        builder.read_content(raw, key)
    if raw:
        _read_other_keys(raw, builder)
    if message.role != "assistant" and (message.calls or message.reasoning):
        raise Invalid("calls or reasoning outside a reply", f"{where} has the role {raw_role!r}")
    results: list[Parsed] = [(result, None) for result in builder.results]
    return results if results and not (message.content or message.calls) else [*results, (message, raw)]


def read_text(owner: RawObject, key: str, notes: Notes) -> str:
    """Pop a text that may be given as parts, or as a message that has them, such as a system prompt."""
    value = owner.get(key)
    if isinstance(value, dict):
        owner, key = owner.pop_object(key), "parts"
        owner.discard("role")
        if not isinstance(owner.get(key), list):
            owner[key] = [owner.pop_first(("parts", "text", "content")) or ""]
    if not isinstance(owner.get(key), list):
        return owner.pop_text(key)
    builder = MessageBuilder(Message("assistant"), _PART_READERS, f"`{owner.spell(key)}`", notes)
    builder.read_content(owner, key)
    return builder.message.content


def read_reasoning(raw: RawObject, reply: Message, where: str, notes: Notes) -> None:
    """Pop the reasoning for a reply. Gateways give it under several keys, so equal copies are read too."""
    raw.discard_empty(*REASONING_KEYS)
    for key in [
        key for key in REASONING_KEYS if key in raw and not isinstance(raw[key], bool | dict | float)
    ]:
        if isinstance(raw[key], list):
            builder = MessageBuilder(Message("assistant"), _PART_READERS, where, notes)
            builder.read_content(raw, key)
            text = builder.message.reasoning or builder.message.content
        else:
            text = raw.pop_text(key)
        reply.reasoning = reply.reasoning or text
        if text and "".join(text.split()) != "".join(reply.reasoning.split()):
            raw[key] = text  # it says something else, so it stays unread


def _peek_role(raw: dict[str, Any]) -> str:
    role = raw.get("role") or raw.get("from") or raw.get("sender")
    if role is None and "parts" in raw:  # Gemini's default
        return "user"
    return to_snake_case(role) if isinstance(role, str) else ""


def _read_other_keys(raw: RawObject, builder: MessageBuilder) -> None:
    """Read what a message has besides its role, its weight and its content."""
    message, where = builder.message, builder.where
    message.name = raw.pop_text("name")
    message.call_id = raw.pop_text("tool_call_id")
    if not _RARE_KEYS.isdisjoint(raw):
        if raw.get("audio"):
            raise builder.refuse("audio")
        raw.discard_empty("audio", "annotations", "function_call", *_CONTENT_KEYS)
        if raw.get("text") == message.content:  # Claude's export has both forms
            del raw["text"]
        read_reasoning(raw, message, where, builder.notes)
    raw.discard_empty("tool_calls")
    if key := raw.find(_CALL_KEYS):
        calls = read_calls(raw, key, where, builder.notes)
        # LangChain repeats those of the content, where streaming may have left them without arguments.
        repeated_ids = {call.id for call in calls if call.id}
        message.calls = (*(call for call in message.calls if call.id not in repeated_ids), *calls)
