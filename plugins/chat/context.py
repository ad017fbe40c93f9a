"""Reads what stands around the messages of a record or a request: its system prompt and its tools."""

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.messages import read_text
from headrace.plugins.chat.tools import read_tools
from headrace.plugins.chat.vendors import opentelemetry
from headrace.plugins.raw import RawObject
from headrace.plugins.values import parse_bool

_SYSTEM_KEYS = ("system", "system_prompt", "system_instruction", opentelemetry.SYSTEM)
TOOL_KEYS = ("tools", "available_tools", "functions", opentelemetry.TOOLS)
_CONTEXT_KEYS = frozenset({*_SYSTEM_KEYS, *TOOL_KEYS, "tool_config", "only_last"})


def build_conversation(messages: list[Message], owner: RawObject, notes: Notes) -> Conversation:
    """Build a conversation from parsed messages, and pop its system prompt, tools and `only_last`."""
    conversation = Conversation(messages)
    add_context(conversation, owner, notes)
    return conversation


def add_context(conversation: Conversation, owner: RawObject, notes: Notes) -> None:
    """Add what `build_conversation` adds, to a conversation that exists."""
    if _CONTEXT_KEYS.isdisjoint(owner):
        return
    messages = conversation.messages
    owner.discard_empty(*_SYSTEM_KEYS, *TOOL_KEYS)
    if key := owner.find(_SYSTEM_KEYS):
        system = read_text(owner, key, notes)
        if not (messages and messages[0].role == "system"):
            messages.insert(0, Message("system", system))
        elif messages[0].content != system:
            raise Invalid("two system prompts", f"`{owner.spell(key)}` differs from the first message")
    if key := owner.find(TOOL_KEYS):
        conversation.tools = read_tools(owner, key, notes)
    elif "tool_config" in owner:  # Bedrock
        conversation.tools = read_tools(owner.pop_object("tool_config"), "tools", notes)
    if (only_last := parse_bool(owner.get("only_last"))) is not None:
        conversation.only_last = only_last
        del owner["only_last"]


def as_context(messages: list[Message]) -> list[Message]:
    """Return the messages, after giving their replies weight 0."""
    for message in messages:
        if message.role == "assistant":
            message.weight = 0.0
    return messages
