"""Reads the prompt of a record whose replies stand apart from it, or are still to be sampled."""

import re

from headrace.plugin import Notes
from headrace.plugins.chat import logs
from headrace.plugins.chat.context import as_context
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.layouts import MESSAGE_KEYS, insert_history, join_input
from headrace.plugins.chat.messages import holds_messages, parse_messages
from headrace.plugins.fields import RawRecord

PROMPT_FIELDS = ("messages", "instruction", "input", "history", "prompt", "system", "tools", "images")
"""The names that `fields` may map for a prompt."""
PROMPT_KEYS = (*MESSAGE_KEYS, "instruction", "prompt", "question", "problem", "query", "input")

_TRANSCRIPT_START = re.compile(r"\s*Human:", re.IGNORECASE)
_TURN_AFTER_BLANK_LINE = re.compile(r"(?:\A\s*|\n\r?\n)(Human|Assistant):", re.IGNORECASE)
_TURN_ON_NEW_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant):", re.IGNORECASE)


def read_prompt(record: RawRecord, notes: Notes) -> Conversation | None:
    """Pop a record's prompt, or return None if it has none. Replies within it are context."""
    key = record.find_mapped_first(PROMPT_KEYS)
    if key == "input":  # a mapped `input` only adds to an instruction or a prompt
        key = record.find_mapped_first(PROMPT_KEYS[:-1]) or key
    if key is None:
        return None
    if key == "input" and isinstance(record[key], dict):  # OpenAI's preference format
        return logs.parse_request(record.pop_object(key), notes)
    if key in MESSAGE_KEYS or holds_messages(record[key]):
        messages = parse_messages(record, key, notes)
    else:
        has_input = key == "instruction" or (key != "input" and "input" in record.fields)
        text = join_input(record, key) if has_input else record.pop_text(key)
        messages = parse_transcript(text) or [Message("user", text)]
    record.discard_empty("history")
    insert_history(messages, record, False, notes)
    return Conversation(as_context(messages))


def parse_transcript(text: str) -> list[Message]:
    """Return the messages of a text that is marked with `Human:` and `Assistant:`, or [] for any other.

    An empty last turn only invites the reply, and is left out.
    """
    if not _TRANSCRIPT_START.match(text):
        return []
    for pattern in (_TURN_AFTER_BLANK_LINE, _TURN_ON_NEW_LINE):
        parts = pattern.split(text)
        if len(parts) > 3:
            messages = [
                Message("user" if role.lower() == "human" else "assistant", content.strip())
                for role, content in zip(parts[1::2], parts[2::2], strict=True)
            ]
            return messages if messages[-1].content else messages[:-1]
    return []
