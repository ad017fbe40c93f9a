"""Recognises a record's layout, and turns it into a conversation."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.messages import parse_messages
from headrace.plugins.chat.placeholders import attach
from headrace.plugins.chat.tools import from_json, parse_tools
from headrace.plugins.fields import describe, flag_of, keys_of, text_of
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document

Record = Mapping[str, Any]

_MESSAGE_KEYS = ("messages", "interactions", "conversations")
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "available_tools", "functions")
_MEDIA_KEYS = ("videos", "audios")
_MESSAGE_LIST = re.compile(
    r'\[\s*\{(?=.*?"(role|from)"\s*:\s*"(?i:system|user|human|assistant|gpt)")', re.DOTALL
)
FIELDS = (
    *("messages", "instruction", "input", "output", "history", "prompt", "completion"),
    *("system", "tools", "chosen", "label", "images", "text"),
)


def parse_record(record: Record, mapped: Collection[str], notes: Notes) -> Conversation | Document:
    """The keys in `mapped` come from `fields`, so they decide the layout before any other."""
    if len(record) == 1 and isinstance(record.get("messages"), list):  # the commonest, with nothing to weigh
        conversation = Conversation(parse_messages(record["messages"], "messages", notes))
        if conversation.has_images():
            attach(conversation.messages, None)
        return conversation
    given = [key for key in _LAYOUTS if record.get(key) is not None]
    given = [key for key in given if key in mapped] or given
    if not given or (given[0] in TEXT_KEYS and given[0] not in mapped and _is_part_of_a_chat(record, mapped)):
        advice = "Name its keys with `fields`, such as `fields: {prompt: question, completion: answer}`"
        raise Invalid("unknown layout", f"{keys_of(record)}. {advice}")
    read = _LAYOUTS[given[0]]
    if read is None:
        notes["plain documents in a chat source, trained whole"] += 1
        return parse_document(record)
    for key in _MEDIA_KEYS:
        if record.get(key):
            raise Invalid("unsupported content", f"the record has `{key}`")
    _check_label(record.get("label"), "label" in mapped, notes)
    if record.get("weight") is not None:
        notes["records whose own `weight` is not used; a weight goes on a message"] += 1
    if given[0] == "prompt" and record.get("input"):
        if "input" in mapped:
            record = {**record, "prompt": _joined(record, "prompt")}
        else:
            notes["records whose `input` is not used; `fields: {input: input}` joins it to the prompt"] += 1

    messages = read(record, given[0], notes)
    if (listed := record.get("images") or record.get("image")) or any(message.images for message in messages):
        attach(messages, listed)
    return conversation_of(messages, record)


def conversation_of(messages: list[Message], record: Record) -> Conversation:
    """Adds what the record holds beside its messages."""
    system = text_of(_first(record, _SYSTEM_KEYS), "`system`")
    if system and not (messages and messages[0].role == "system" and messages[0].content == system):
        if messages and messages[0].role == "system":
            raise Invalid("two system prompts", "`system` differs from the first message")
        messages.insert(0, Message("system", system))
    return Conversation(
        messages, parse_tools(_first(record, _TOOL_KEYS)), bool(flag_of(record.get("only_last")))
    )


def _is_part_of_a_chat(record: Record, mapped: Collection[str]) -> bool:
    """Then its `text` or `content` is no document, and training on all of it would be a guess."""
    return bool(mapped) or any(key in record for key in ("role", "completion", "output"))


def _check_label(label: object, mapped: bool, notes: Notes) -> None:
    """A `label` of 0 may be a class, so it is a verdict only where `fields` says so."""
    zero = label in (0, "0") and label is not False
    if flag_of(label) is False or (zero and mapped):
        raise Drop("undesirable answer", "its `label` is false")
    if zero:
        notes["records with `label: 0`, trained; `fields: {label: label}` drops them"] += 1


def _joined(record: Record, key: str) -> str:
    return "\n\n".join(filter(None, (text_of(record.get(name), f"`{name}`") for name in (key, "input"))))


def _unwrapped(value: Any) -> Any:
    """A table's cell holds a list of messages as JSON text."""
    if isinstance(value, str) and value.startswith("[") and _MESSAGE_LIST.match(value):
        return from_json(value, "messages are not JSON", "a prompt or answer that lists messages")
    return value


def _first(record: Record, keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(record.get, keys)), None)


def _listed(record: Record, key: str, notes: Notes) -> list[Message]:
    messages = parse_messages(record[key], key, notes)
    if record.get("chosen") is None or (messages and messages[-1].role == "assistant"):
        return messages
    return _answered(messages, record, "chosen", notes)


def _alpaca(record: Record, key: str, notes: Notes) -> list[Message]:
    history = from_json(record.get("history") or [], "history is not JSON", "`history`")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise Invalid("malformed history", f"`history` is {describe(history)}, not a list of [prompt, reply]")
    messages = []
    for prompt, reply in history:
        messages.append(Message("user", text_of(prompt, "a prompt in `history`")))
        messages.append(Message("assistant", text_of(reply, "a reply in `history`")))
    return _answered([*messages, Message("user", _joined(record, "instruction"))], record, "output", notes)


def _prompted(record: Record, key: str, notes: Notes) -> list[Message]:
    prompt = _unwrapped(record.get("prompt"))
    if not isinstance(prompt, list):
        messages = [Message("user", text_of(prompt, "`prompt`"))] if prompt is not None else []
        return _answered(messages, record, "completion", notes)
    messages = parse_messages(prompt, "prompt", notes)
    for message in messages:
        if message.role == "assistant":
            message.weight = 0.0
    return _answered(messages, record, "completion", notes)


def _answered(prompt: list[Message], record: Record, key: str, notes: Notes) -> list[Message]:
    if record.get(key) is None and record.get("chosen") is not None:
        key = "chosen"
    answer = _unwrapped(record.get(key))
    if answer is None:
        raise Invalid("nothing to train on", f"it lacks `{key}`; {keys_of(record)}")
    if key == "chosen":
        notes["preference pairs, trained on the chosen answer"] += 1
    if not isinstance(answer, list | dict):
        return [*prompt, Message("assistant", text_of(answer, f"`{key}`"))]
    messages = parse_messages(answer if isinstance(answer, list) else [answer], key, notes)
    if key == "chosen" and messages and messages[0].role in ("system", "user"):
        return messages  # it is the whole conversation, prompt included
    return prompt + messages


_LAYOUTS: dict[str, Callable[[Record, str, Notes], list[Message]] | None] = {
    **dict.fromkeys(_MESSAGE_KEYS, _listed),
    "instruction": _alpaca,
    "prompt": _prompted,
    "chosen": _prompted,
    **dict.fromkeys(TEXT_KEYS, None),
}
