"""Reads a file of tools, for a source's `tools` and for `headrace generate --tools`."""

from pathlib import Path
from typing import Any

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.context import build_conversation
from headrace.plugins.raw import RawObject
from headrace.plugins.sources.files import read_file


def read_tool_file(path: Path) -> str:
    """Return the value of `Conversation.tools` for a file of tools, or of one object that lists them."""
    records = [record for _, record in read_file(path)]
    is_wrapped = isinstance(records[0], dict) and records[0].keys() & {"tools", "functions", "toolConfig"}
    return parse_tool_list(records[0] if is_wrapped else {"tools": records}, str(path))


def parse_tool_list(owner: Any, label: str) -> str:
    """Return the value of `Conversation.tools` for an object with `tools`. `label` names it in errors."""
    try:
        return build_conversation([], RawObject(owner), Notes()).tools
    except Invalid as error:
        raise JobError(f"{label}: {error.reason}: {error.detail}.") from None
