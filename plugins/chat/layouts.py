"""Detects a raw record's layout, such as OpenAI, ShareGPT or Alpaca, and parses it into a conversation."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.messages import parse_messages
from headrace.plugins.chat.placeholders import attach_images
from headrace.plugins.chat.tools import decode_if_json, parse_tools
from headrace.plugins.fields import describe_keys, describe_value, parse_bool, parse_text
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document

Record = Mapping[str, Any]

_MESSAGE_KEYS = ("messages", "interactions", "conversations")
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "available_tools", "functions")
_MEDIA_KEYS = ("videos", "audios")
BULKY_KEYS = {*_MESSAGE_KEYS, *_TOOL_KEYS, "image", "images"}
"""The keys that a scorer does not get as they are."""
_JSON_MESSAGE_LIST = re.compile(
    r'\[\s*\{(?=.*?"(role|from)"\s*:\s*"(?i:system|user|human|assistant|gpt)")', re.DOTALL
)
FIELDS = (
    *("messages", "instruction", "input", "output", "history", "prompt", "completion"),
    *("system", "tools", "chosen", "label", "images", "text"),
)
"""The names that a chat source's `fields` may map."""


def parse_record(record: Record, mapped_keys: Collection[str], notes: Notes) -> Conversation | Document:
    """Parse a record in any layout, or raise `Invalid` or `Drop`. Plain text becomes a `Document`.

    The first key of `_LAYOUT_PARSERS` that the record has decides the layout. `mapped_keys` take precedence,
    since the user named them in `fields`. The conversation is not validated yet.
    """
    if len(record) == 1 and isinstance(record.get("messages"), list):  # a fast path for the usual record
        conversation = Conversation(parse_messages(record["messages"], "messages", notes))
        if conversation.has_images():
            attach_images(conversation.messages, None)
        return conversation
    present_keys = [key for key in _LAYOUT_PARSERS if record.get(key) is not None]
    present_keys = [key for key in present_keys if key in mapped_keys] or present_keys
    layout_key = present_keys[0] if present_keys else None
    if layout_key is None or (
        layout_key in TEXT_KEYS and layout_key not in mapped_keys and _is_part_of_a_chat(record, mapped_keys)
    ):
        advice = "Name its keys with `fields`, such as `fields: {prompt: question, completion: answer}`"
        raise Invalid("unknown layout", f"{describe_keys(record)}. {advice}")
    parse_layout = _LAYOUT_PARSERS[layout_key]
    if parse_layout is None:
        notes["plain documents in a chat source, trained whole"] += 1
        return parse_document(record)
    for key in _MEDIA_KEYS:
        if record.get(key):
            raise Invalid("unsupported content", f"the record has `{key}`")
    _check_label(record.get("label"), "label" in mapped_keys, notes)
    if record.get("weight") is not None:
        notes["records whose own `weight` is not used; a weight goes on a message"] += 1
    if layout_key == "prompt" and record.get("input"):
        if "input" in mapped_keys:
            record = {**record, "prompt": _join_input(record, "prompt")}
        else:
            notes["records whose `input` is not used; `fields: {input: input}` joins it to the prompt"] += 1

    messages = parse_layout(record, layout_key, notes)
    raw_images = record.get("images") or record.get("image")
    if raw_images or any(message.images for message in messages):
        attach_images(messages, raw_images)
    return build_conversation(messages, record)


def build_conversation(messages: list[Message], record: Record) -> Conversation:
    """Build a conversation from parsed messages and the record's system prompt, tools and `only_last`."""
    system = parse_text(_first_value(record, _SYSTEM_KEYS), "`system`")
    if system and not (messages and messages[0].role == "system" and messages[0].content == system):
        if messages and messages[0].role == "system":
            raise Invalid("two system prompts", "`system` differs from the first message")
        messages.insert(0, Message("system", system))
    return Conversation(
        messages, parse_tools(_first_value(record, _TOOL_KEYS)), bool(parse_bool(record.get("only_last")))
    )


def _is_part_of_a_chat(record: Record, mapped_keys: Collection[str]) -> bool:
    """Return whether a record with `text` or `content` seems to be a piece of a chat, not a document.

    Training on all of its text would then be a guess.
    """
    has_mapped_keys = any(key != "group" for key in mapped_keys)
    return has_mapped_keys or any(key in record for key in ("role", "completion", "output"))


def _check_label(label: object, is_mapped: bool, notes: Notes) -> None:
    """Drop a record whose `label` is false. A 0 may be a class, so it counts only if `fields` maps it."""
    is_zero = label in (0, "0") and label is not False
    if parse_bool(label) is False or (is_zero and is_mapped):
        raise Drop("undesirable answer", "its `label` is false")
    if is_zero:
        notes["records with `label: 0`, trained; `fields: {label: label}` drops them"] += 1


def _join_input(record: Record, key: str) -> str:
    """Return the text under `key` and the record's `input`, separated by a blank line."""
    return "\n\n".join(filter(None, (parse_text(record.get(name), f"`{name}`") for name in (key, "input"))))


def _decode_message_list(value: Any) -> Any:
    """Decode a list of messages that is JSON text, as in a table's cell. Return any other value as it is."""
    if isinstance(value, str) and value.startswith("[") and _JSON_MESSAGE_LIST.match(value):
        return decode_if_json(value, "messages are not JSON", "a prompt or answer that lists messages")
    return value


def _first_value(record: Record, keys: tuple[str, ...]) -> Any:
    """Return the first value under `keys` that is not empty, or None."""
    return next(filter(None, map(record.get, keys)), None)


def _parse_message_list(record: Record, key: str, notes: Notes) -> list[Message]:
    """Parse the OpenAI and ShareGPT layouts. If the messages end on no reply, `chosen` supplies it."""
    messages = parse_messages(record[key], key, notes)
    if record.get("chosen") is None or (messages and messages[-1].role == "assistant"):
        return messages
    return _append_answer(messages, record, "chosen", notes)


def _parse_alpaca(record: Record, key: str, notes: Notes) -> list[Message]:
    """Parse `instruction`, `input` and `output`, after any `history` of [prompt, reply] pairs."""
    history = decode_if_json(record.get("history") or [], "history is not JSON", "`history`")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise Invalid(
            "malformed history", f"`history` is {describe_value(history)}, not a list of [prompt, reply]"
        )
    messages = []
    for prompt, reply in history:
        messages.append(Message("user", parse_text(prompt, "a prompt in `history`")))
        messages.append(Message("assistant", parse_text(reply, "a reply in `history`")))
    messages.append(Message("user", _join_input(record, "instruction")))
    return _append_answer(messages, record, "output", notes)


def _parse_prompt_completion(record: Record, key: str, notes: Notes) -> list[Message]:
    """Parse `prompt` and `completion`, each a text or messages. Replies in the prompt are not trained."""
    prompt = _decode_message_list(record.get("prompt"))
    if not isinstance(prompt, list):
        messages = [Message("user", parse_text(prompt, "`prompt`"))] if prompt is not None else []
        return _append_answer(messages, record, "completion", notes)
    messages = parse_messages(prompt, "prompt", notes)
    for message in messages:
        if message.role == "assistant":
            message.weight = 0.0
    return _append_answer(messages, record, "completion", notes)


def _append_answer(prompt: list[Message], record: Record, key: str, notes: Notes) -> list[Message]:
    """Return the prompt followed by the answer, which is under `key` or else under `chosen`."""
    if record.get(key) is None and record.get("chosen") is not None:
        key = "chosen"
    answer = _decode_message_list(record.get(key))
    if answer is None:
        raise Invalid("nothing to train on", f"it lacks `{key}`; {describe_keys(record)}")
    if key == "chosen":
        notes["preference pairs, trained on the chosen answer"] += 1
    if key == "completion" and isinstance(answer, bool):  # a label, which a CSV file would spell out too
        answer = str(answer).lower()
    if not isinstance(answer, list | dict):
        return [*prompt, Message("assistant", parse_text(answer, f"`{key}`"))]
    messages = parse_messages(answer if isinstance(answer, list) else [answer], key, notes)
    if key == "chosen" and messages and messages[0].role in ("system", "user"):
        return messages  # it is the whole conversation, prompt included
    return prompt + messages


_LAYOUT_PARSERS: dict[str, Callable[[Record, str, Notes], list[Message]] | None] = {
    **dict.fromkeys(_MESSAGE_KEYS, _parse_message_list),
    "instruction": _parse_alpaca,
    "prompt": _parse_prompt_completion,
    "chosen": _parse_prompt_completion,
    **dict.fromkeys(TEXT_KEYS, None),
}
"""By the key that identifies a layout, its parser, in order of precedence. None stands for plain text."""
