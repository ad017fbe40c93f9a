"""Reads the file of `headrace generate --conversation`, in any format of a source."""

from collections.abc import Mapping
from pathlib import Path

from headrace.errors import Drop, Invalid, JobError
from headrace.plugin import Notes
from headrace.plugins.chat import layouts
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import RawRecord, require_object
from headrace.plugins.sources.files import read_file
from headrace.strings.keys import snake_case_keys, to_snake_case

_PROMPT_FIELDS = ("messages", "prompt", "instruction")


def read_conversations(path: Path, fields: Mapping[str, str]) -> list[tuple[str, Conversation]]:
    """Return each conversation with its origin, up to the point where the model is to reply.

    A file of bare messages is one conversation. `fields` applies to the records that have its prompt.
    """
    records = list(read_file(path))
    if all(isinstance(raw, dict) and snake_case_keys(raw).keys() & {"role", "from"} for _, raw in records):
        records = [(str(path), {"messages": [raw for _, raw in records]})]
    conversations = []
    for origin, raw in records:
        try:
            conversations.append((origin, _parse_conversation(raw, fields)))
        except Drop as drop:
            raise JobError(f"{origin}: {drop.reason}: {drop.detail}.") from None
    return conversations


def _parse_conversation(raw: object, fields: Mapping[str, str]) -> Conversation:
    raw = snake_case_keys(require_object({"messages": raw} if isinstance(raw, list) else raw))
    prompt_keys = {to_snake_case(fields[name].partition(".")[0]) for name in _PROMPT_FIELDS if name in fields}
    record = RawRecord(raw, fields if prompt_keys & raw.keys() else {}, Notes())
    for key in ("label", "kto_tag", "weight"):  # they rate a reply that is not used
        record.pop(key, None)
    if record.keys() & {"prompt", "instruction"}:
        record.update({key: "" for key in ("completion", "output") if record.get(key) is None})
    conversation = layouts.parse_record(record, Notes())
    if not isinstance(conversation, Conversation):
        raise Invalid("unknown layout", f"{record.describe()}, and needs `messages` or `prompt`")
    if conversation.has_images():
        raise Invalid("images are not read from this file", "give one with --image, and a PROMPT")
    messages = conversation.messages
    while messages and messages[-1].role == "assistant":
        messages.pop()
    messages.append(Message("assistant", "?"))  # validation pairs calls with results, and needs a reply
    validate(conversation, Notes())
    messages.pop()
    return conversation
