"""Reads the files of `headrace generate --conversation` and `--tools`, in any format of a source."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from headrace.errors import Drop, Invalid, JobError
from headrace.plugin import Notes, SourceContext
from headrace.plugins.chat import layouts
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.tools import parse_tools
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import apply_fields, describe_keys, snake_case_keys, to_snake_case
from headrace.plugins.sources.files import Files
from headrace.store import Store

_PROMPT_FIELDS = ("messages", "prompt", "instruction")


def read_tools(path: Path) -> str:
    """Return the value of `Conversation.tools` for a file of tools, or of one object that lists them."""
    records = [record for _, record in _read_records(path)]
    first = records[0]
    try:
        return parse_tools(first["tools"] if isinstance(first, dict) and "tools" in first else records)
    except Invalid as error:
        raise JobError(f"{path}: {error.reason}: {error.detail}.") from None


def read_conversations(path: Path, fields: Mapping[str, str]) -> list[tuple[str, Conversation]]:
    """Return each conversation with its origin, up to the point where the model is to reply.

    A file of bare messages is one conversation. `fields` applies to the records that have its prompt.
    """
    records = list(_read_records(path))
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
    record = apply_fields({"messages": raw} if isinstance(raw, list) else raw, {}, Notes())
    prompt_keys = {to_snake_case(fields[name].partition(".")[0]) for name in _PROMPT_FIELDS if name in fields}
    fields = fields if prompt_keys & record.keys() else {}
    record = {key: value for key, value in apply_fields(record, fields, Notes()).items() if value is not None}
    record.pop("label", None)  # it rates a reply that is not used
    no_replies = {"completion": "", "output": ""} if record.keys() & set(_PROMPT_FIELDS) else {}
    conversation = layouts.parse_record(no_replies | record, fields, Notes())
    if not isinstance(conversation, Conversation):
        raise Invalid("unknown layout", f"{describe_keys(record)}, and needs `messages` or `prompt`")
    if conversation.has_images():
        raise Invalid("images are not read from this file", "give one with --image, and a PROMPT")
    messages = conversation.messages
    while messages and messages[-1].role == "assistant":
        messages.pop()
    messages.append(Message("assistant", "?"))  # validation pairs calls with results, and needs a reply
    validate(conversation, Notes())
    messages.pop()
    return conversation


def _read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the origin and the value of each record. Raise `JobError` for an unreadable one, or for none."""
    if not path.is_file():
        raise JobError(f"Cannot read {path}: there is no such file.")
    is_empty = True
    with TemporaryDirectory() as store:
        context = SourceContext(str(path), Path.cwd(), Store.create(store), Notes())
        for origin, piece in Files(Files.Settings()).cut(context):
            for offset, record in Files.read(piece, Notes()):
                if isinstance(record, Drop):
                    raise JobError(f"{origin.at(offset)}: {record.reason}: {record.detail}.")
                is_empty = False
                yield origin.at(offset), record
    if is_empty:
        raise JobError(f"{path} holds no records.")
