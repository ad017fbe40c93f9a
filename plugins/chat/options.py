"""Applies a source's options, such as `system` and `reasoning: drop`, to a parsed conversation."""

from itertools import takewhile

from headrace.plugin import Notes
from headrace.plugins.chat import placeholders
from headrace.plugins.chat.call_checks import count_faulty_calls
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.settings import RenderingOptions


def apply_context_options(conversation: Conversation, options: RenderingOptions, notes: Notes) -> None:
    """Give a conversation the system prompt and the tools that the options name, in place."""
    if options.system is not None:
        messages = conversation.messages
        count = len(list(takewhile(lambda message: message.role == "system", messages)))
        notes["conversations whose system prompt was replaced"] += any(
            message.content != options.system for message in messages[:count]
        )
        messages[:count] = [Message("system", options.system)] if options.system else []
    if options.tools is not None:
        tools = str(options.tools)  # `load_options` has made it JSON text
        notes["conversations whose list of tools was replaced"] += conversation.tools not in ("", tools)
        conversation.tools = tools


def apply_options(conversation: Conversation, options: RenderingOptions, notes: Notes) -> None:
    """Apply a source's options to a conversation in place, and note its images and its faulty calls."""
    apply_context_options(conversation, options, notes)
    count_faulty_calls(conversation, notes)
    if options.reasoning == "drop":
        for message in conversation.messages:
            notes["replies whose reasoning was dropped"] += bool(message.reasoning)
            message.reasoning = ""
    if options.tool_list == "drop" and conversation.tools:
        notes["conversations whose list of tools was dropped"] += 1
        conversation.tools = ""
    if conversation.has_images():
        if options.images == "keep":
            notes[placeholders.WITH_IMAGES] += 1
        else:
            notes["conversations whose images were dropped"] += 1
            placeholders.remove_images(conversation.messages)
