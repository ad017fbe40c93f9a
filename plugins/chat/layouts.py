"""Recognises a record's layout, and turns it into a conversation."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.messages import parse_messages
from headrace.plugins.chat.tools import from_json, parse_tools
from headrace.plugins.fields import describe, keys_of, text_of
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document

Record = Mapping[str, Any]

_MESSAGE_KEYS = ("messages", "interactions", "conversations")
_SYSTEM_KEYS = ("system", "system_prompt")
_TOOL_KEYS = ("tools", "available_tools", "functions")
_MEDIA_KEYS = ("images", "videos", "audios")
FIELDS = (
    *("messages", "instruction", "input", "output", "history", "prompt", "completion"),
    *("system", "tools", "chosen", "label", "text"),
)


def parse_record(record: Record, mapped: Collection[str], notes: Notes) -> Conversation | Document:
    """The keys in `mapped` come from `fields`, so they decide the layout before any other."""
    given = [key for key in (*mapped, *_LAYOUTS) if key in _LAYOUTS and record.get(key) is not None]
    if not given:
        advice = "Name its keys with `fields`, such as `fields: {prompt: question, completion: answer}`"
        raise Invalid("unknown layout", f"{keys_of(record)}. {advice}")
    read = _LAYOUTS[given[0]]
    if read is None:
        notes["plain documents in a chat source, trained whole"] += 1
        return parse_document(record)
    for key in _MEDIA_KEYS:
        if record.get(key):
            raise Invalid("unsupported content", f"the record has `{key}`")
    if record.get("label") in (False, "false", "False", "FALSE"):
        raise Drop("undesirable answer", "its `label` is false")

    messages = read(record, given[0], notes)
    system = text_of(_first(record, _SYSTEM_KEYS), "`system`")
    if system and not (messages and messages[0].role == "system" and messages[0].content == system):
        if messages and messages[0].role == "system":
            raise Invalid("two system prompts", "`system` differs from the first message")
        messages.insert(0, Message("system", system))
    return Conversation(messages, parse_tools(_first(record, _TOOL_KEYS)), record.get("only_last") is True)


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
    parts = (text_of(record.get(name), f"`{name}`") for name in ("instruction", "input"))
    return _answered([*messages, Message("user", "\n\n".join(filter(None, parts)))], record, "output", notes)


def _prompted(record: Record, key: str, notes: Notes) -> list[Message]:
    prompt = record.get("prompt")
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
    answer = record.get(key)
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
