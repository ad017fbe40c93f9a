"""Detects a raw record's layout, such as OpenAI, ShareGPT or Alpaca, and parses it into a conversation."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat import logs, trees
from headrace.plugins.chat.context import TOOL_KEYS, add_context, as_context
from headrace.plugins.chat.conversation import Conversation, ConversationWithRationale, Message
from headrace.plugins.chat.messages import (
    CUT_OFF,
    holds_messages,
    holds_one_message,
    mask_cut_off,
    parse_messages,
    read_message,
    read_message_list,
    read_reasoning,
)
from headrace.plugins.chat.placeholders import attach_images
from headrace.plugins.chat.signals import REASONING_KEYS, STOP_KEYS, check_verdict, parse_weight, read_cut_off
from headrace.plugins.chat.tools import decode_structure
from headrace.plugins.chat.vendors import chatgpt, opentelemetry
from headrace.plugins.fields import RawRecord
from headrace.plugins.language.documents import TEXT_KEYS, Document, parse_document
from headrace.plugins.values import describe_value, parse_text
from headrace.strings.keys import follow_path, to_snake_case
from headrace.strings.literals import decode_cell

MESSAGE_KEYS = ("messages", "interactions", "conversations")
_OTHER_MESSAGE_KEYS = ("contents", "conversation", "chat_messages")  # only if they hold a list
_PREFERRED_KEYS = ("chosen", "preferred_output")
_ANSWER_KEYS = ("completion", *_PREFERRED_KEYS, "output")
_ALPACA_ANSWER_KEYS = ("output", "completion", *_PREFERRED_KEYS)
_RARE_KEYS = frozenset(
    {"videos", "audios", "history", "label", "kto_tag", "weight", *REASONING_KEYS, *STOP_KEYS}
)
_BULKY_KEYS = {*MESSAGE_KEYS, *_OTHER_MESSAGE_KEYS, *TOOL_KEYS, "mapping", "image", "images"}
"""The keys that a scorer does not get as they are."""
FIELDS = (
    *("messages", "instruction", "input", "output", "history", "prompt", "completion", "reasoning"),
    *("system", "tools", "chosen", "label", "weight", "images", "text"),
)
"""The names that a chat source's `fields` may map."""


def collect_scorer_values(raw: object, fields: Mapping[str, str]) -> dict[str, Any]:
    """Return a raw record's keys for a scorer, both as they are written and as `fields` names them."""
    raw = raw if isinstance(raw, dict) else {}
    values = raw | RawRecord(raw, fields, Notes())
    return {key: value for key, value in values.items() if to_snake_case(key) not in _BULKY_KEYS}


def parse_record(record: RawRecord, notes: Notes) -> Conversation | Document:
    """Parse a record in any layout, or raise `Invalid` or `Drop`. Plain text becomes a `Document`.

    The conversation is not validated yet.
    """
    cut_off_before = notes.get(CUT_OFF, 0)
    if len(record) == 1 and type(record.get("messages")) is list:  # a fast path for the usual record
        conversation = Conversation(parse_messages(record, "messages", notes))
        if conversation.has_images():
            attach_images(conversation.messages, record)
    elif parse_layout := _find_layout(record):
        conversation = _parse_conversation(record, parse_layout, notes)
    else:
        notes["plain documents in a chat source, trained whole"] += 1
        return parse_document(record)
    if notes.get(CUT_OFF, 0) > cut_off_before and not conversation.reply_indices():
        notes[CUT_OFF] = cut_off_before
        raise Drop(logs.CUT_OFF, "a limit, a filter or an error ended it")
    return conversation


_LayoutParser = Callable[[RawRecord, Notes], Conversation]


def _find_layout(record: RawRecord) -> _LayoutParser | None:
    """Return the layout's parser, or None for plain text. Keys that `fields` maps come first."""
    key = record.find_mapped_first(_LAYOUT_PARSERS)
    if key is not None and (key not in TEXT_KEYS or key in record.fields):
        return _LAYOUT_PARSERS[key]
    has_mapped_keys = bool(record.fields.keys() - {"group"})
    if "input" in record.fields and not isinstance(record.get("input"), dict | None):
        return _parse_prompt_and_answer
    if not record.keys().isdisjoint(_VENDOR_KEYS):
        for is_layout, parse_layout in _VENDOR_LAYOUTS:
            if is_layout(record):
                return parse_layout
    # Training on all the text of a piece of a chat would be a guess.
    if key is not None and not (has_mapped_keys or record.keys() & {"role", "completion", "output"}):
        return None
    advice = "Name its keys with `fields`, such as `fields: {prompt: question, completion: answer}`"
    if missing := [path for name, path in record.fields.items() if name != "group" and record[name] is None]:
        advice = f"It lacks {missing[0]!r}, which `fields` names"
    elif "role" in record or {"type", "data"} <= record.keys():
        advice = 'It is a single message. Write each conversation as {"messages": [...]}'
    elif "custom_id" in record:
        advice = (
            "It is a batch's result, whose request is not in this source as JSONL. Name both files' folder"
        )
    raise Invalid("unknown layout", f"{record.describe()}. {advice}")


def _parse_conversation(record: RawRecord, parse_layout: _LayoutParser, notes: Notes) -> Conversation:
    """Parse the layout, and then the keys that any layout may have."""
    has_rare_keys = not _RARE_KEYS.isdisjoint(record)
    if has_rare_keys:
        record.discard_empty("videos", "audios", "history")
        if key := record.find(("videos", "audios")):
            raise Invalid("unsupported content", f"the record has `{key}`")
        check_verdict(record, notes)
    conversation = parse_layout(record, notes)
    messages = conversation.messages
    insert_history(messages, record, parse_layout is _parse_alpaca, notes)
    if "images" in record or "image" in record or conversation.has_images():
        attach_images(messages, record)
    add_context(conversation, record, notes)
    if has_rare_keys and messages and messages[-1].role == "assistant":
        had_reasoning = any(message.reasoning for message in messages)
        read_reasoning(record, messages[-1], "the record", notes)
        if messages[-1].reasoning and not had_reasoning and "reasoning" not in record.fields:
            conversation = ConversationWithRationale(messages, conversation.tools, conversation.only_last)
        if read_cut_off(record) and messages[-1].is_trained:
            notes[CUT_OFF] += 1
            messages[-1].weight = 0.0
    if has_rare_keys and record.find(["weight"]):
        _apply_weight(record, messages, notes)
    return conversation


def _apply_weight(record: RawRecord, messages: list[Message], notes: Notes) -> None:
    """Multiply the weight of each reply by the record's."""
    try:
        weight = 1.0 if record["weight"] == "" else parse_weight(record["weight"], "the record")
    except Invalid:
        if "weight" in record.fields:
            raise
        return  # such as "70 kg". It stays unread.
    del record["weight"]
    if not weight:
        raise Drop("weight of 0", f"its `{record.spell('weight')}` is 0")
    notes["records whose own `weight` multiplies their loss"] += weight != 1
    for message in messages:
        message.weight *= weight


def insert_history(messages: list[Message], record: RawRecord, is_trained: bool, notes: Notes) -> None:
    """Put the record's earlier turns before the messages, but after a system prompt."""
    if "history" in record:
        start = int(bool(messages) and messages[0].role == "system")
        messages[start:start] = _read_history(record, is_trained, notes)


def _read_history(record: RawRecord, is_trained: bool, notes: Notes) -> list[Message]:
    """Pop the earlier turns, which are [prompt, reply] pairs or messages."""
    history = decode_cell(record["history"])
    if isinstance(history, list) and all(isinstance(item, dict) for item in history):
        messages = parse_messages(record, "history", notes)
    elif isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        del record["history"]
        messages = []
        for prompt, reply in history:
            messages.append(Message("user", parse_text(prompt, "a prompt in `history`")))
            messages.append(Message("assistant", parse_text(reply, "a reply in `history`")))
    elif is_trained or "history" in record.fields:
        history = decode_structure(history, "history is not JSON", f"`{record.spell('history')}`")
        cause = f"`{record.spell('history')}` is {describe_value(history)}, not a list of [prompt, reply]"
        raise Invalid("malformed history", cause)
    else:
        return []  # it may mean something else, and stays unread
    return messages if is_trained else as_context(messages)


def _parse_message_list(record: RawRecord, notes: Notes) -> Conversation:
    """Parse a list of messages. If it ends on no reply, an answer or a response beside it supplies one."""
    messages = parse_messages(
        record, record.find_mapped_first(MESSAGE_KEYS + _OTHER_MESSAGE_KEYS) or "messages", notes
    )
    if messages and messages[-1].role == "assistant":
        return Conversation(messages)
    if key := _find_answer(record, _ANSWER_KEYS):
        prompt = messages if key == "chosen" else as_context(messages)
        return Conversation(_append_answer(prompt, record, key, notes))
    if isinstance(decode_cell(record.get("choices")), list):
        return logs.add_response(Conversation(messages), record, notes)
    if holds_messages(record.get("response")):
        notes[logs.LOGGED] += 1
        return Conversation(_append_answer(as_context(messages), record, "response", notes))
    if "response" in record or record.get("error"):
        return logs.add_response(Conversation(messages), logs.pop_response(record, "response"), notes)
    return Conversation(messages)


def join_input(record: RawRecord, key: str) -> str:
    """Pop the text under `key` and the record's `input`, and separate them by a blank line."""
    first, second = record.pop_text(key), record.pop_text("input")
    return f"{first}\n\n{second}" if first and second else first or second


def _parse_alpaca(record: RawRecord, notes: Notes) -> Conversation:
    """Parse `instruction`, `input` and `output`."""
    prompt = join_input(record, "instruction")
    key = _find_answer(record, _ALPACA_ANSWER_KEYS) or _name_answer(record, "output")
    return Conversation(_append_answer([Message("user", prompt)], record, key, notes))


def _parse_prompt_and_answer(record: RawRecord, notes: Notes) -> Conversation:
    """Parse `prompt` and `completion`, each a text or messages. Replies in the prompt are not trained."""
    prompt = record.get("prompt")
    if isinstance(prompt, dict) and "replies" in prompt:
        raise Invalid("messages form a tree", "`prompt` has `replies`, and names no branch to train on")
    if holds_messages(prompt):
        messages = as_context(parse_messages(record, "prompt", notes))
    else:
        text = join_input(record, "prompt") if "input" in record.fields else record.pop_text("prompt")
        messages = [Message("user", text)] if text or prompt is not None else []
        if record.get("input"):
            notes["records whose `input` is not used; `fields: {input: input}` joins it to the prompt"] += 1
    key = _find_answer(record, _ANSWER_KEYS) or _name_answer(record, "completion")
    return Conversation(_append_answer(messages, record, key, notes))


def _find_answer(record: RawRecord, keys: tuple[str, ...]) -> str | None:
    """Return the first of the keys that has a value. Beside a mapped one, only a preferred answer may."""
    key = record.find_mapped_first(keys)
    if key is None or key in record.fields or record.fields.keys().isdisjoint(keys):
        return key
    return record.find(_PREFERRED_KEYS)


def _name_answer(record: RawRecord, default: str) -> str:
    return next((key for key in _ANSWER_KEYS if key in record.fields), default)


def _append_answer(prompt: list[Message], record: RawRecord, key: str, notes: Notes) -> list[Message]:
    """Return the prompt followed by the answer under `key`."""
    answer = record.get(key)
    if type(answer) is str and not answer.startswith(("[", "{", " ")) and key not in _PREFERRED_KEYS:
        return [*prompt, Message("assistant", record.pop(key))]  # the usual case
    if answer is None:
        raise Invalid("nothing to train on", f"it lacks `{record.spell(key)}`; {record.describe()}")
    if key in _PREFERRED_KEYS:
        notes["preference pairs, trained on the chosen answer"] += 1
    if isinstance(answer, bool) and key == "completion":  # a label, which a CSV file would spell out too
        record[key] = str(answer).lower()
    if holds_one_message(answer):
        messages = mask_cut_off(read_message(record.pop_object(key), "message 1", notes), notes)
    elif holds_messages(answer):
        messages = parse_messages(record, key, notes)
    else:
        return [*prompt, Message("assistant", record.pop_text(key))]
    if key == "chosen" and messages and messages[0].role in ("system", "user"):
        return messages  # it is the whole conversation, prompt included
    return prompt + messages


def _parse_preference(record: RawRecord, notes: Notes) -> Conversation:
    """Parse OpenAI's preference format, whose `input` is a request."""
    conversation = logs.parse_request(record.pop_object("input"), notes)
    key = _find_answer(record, ("preferred_output",)) or "preferred_output"
    conversation.messages = _append_answer(conversation.messages, record, key, notes)
    return conversation


def _parse_chatgpt(record: RawRecord, notes: Notes) -> Conversation:
    parsed = read_message_list(record, "mapping", chatgpt.to_messages(record, notes), notes)
    return Conversation(mask_cut_off(parsed, notes))


def _parse_open_webui(record: RawRecord, notes: Notes) -> Conversation:
    """Parse a chat of Open WebUI's export. Its `messages` only repeat a branch of its `history`."""
    chat = record.pop_object("chat")
    chat.discard("messages")
    return Conversation(parse_messages(chat.pop_object("history"), "messages", notes))


_LAYOUT_PARSERS: dict[str, _LayoutParser | None] = {
    **dict.fromkeys(MESSAGE_KEYS, _parse_message_list),
    "instruction": _parse_alpaca,
    "prompt": _parse_prompt_and_answer,
    "chosen": _parse_prompt_and_answer,
    **dict.fromkeys(TEXT_KEYS, None),
}
"""By the key that identifies a layout, its parser, in order of precedence. None stands for plain text."""

_VENDOR_LAYOUTS: list[tuple[Callable[[RawRecord], object], _LayoutParser]] = [
    (lambda record: any(holds_messages(record.get(key)) for key in _OTHER_MESSAGE_KEYS), _parse_message_list),
    (lambda record: isinstance(record.get("mapping"), dict), _parse_chatgpt),
    (lambda record: trees.is_tree(follow_path(record, "chat.history.messages")[1]), _parse_open_webui),
    (lambda record: "preferred_output" in record, _parse_preference),
    (opentelemetry.is_span, logs.parse_span),
    (logs.find_request, logs.parse_log),
]
"""The layouts whose keys are common words, each with a test of the values under them."""
_VENDOR_KEYS = {
    *_OTHER_MESSAGE_KEYS,
    *logs.REQUEST_KEYS,
    "mapping",
    "chat",
    "preferred_output",
    "attributes",
    opentelemetry.INPUT,
}
