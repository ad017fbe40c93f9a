"""Restores the start of replies that were recorded from where a generation prompt left off.

The prompt of a reasoning model may end on `<think>`. What the model then writes closes a tag that it never
opened, and a template that prints it as it is would train it without the opening.
"""

import re
from collections.abc import Container
from typing import NamedTuple, Self

from msgspec import structs

from headrace.plugin import Notes
from headrace.plugin.reply import REASONING_TAGS
from headrace.plugins.chat.conversation import Conversation, Message


class Prefill(NamedTuple):
    """The tag that a generation prompt leaves open."""

    text: str
    """The opening tag, with the white space after it."""
    closing_tag: str
    is_reserved: bool
    """Whether the tags are special tokens, which data cannot spell. The template then has to write them."""

    @classmethod
    def find(cls, prompt: str, reserved: Container[str]) -> Self | None:
        """Return the prefill at the end of a generation prompt, if it has one."""
        for opening, closing in REASONING_TAGS:
            if match := re.search(rf"{re.escape(opening)}\s*\Z", prompt):
                return cls(match[0], closing, closing in reserved)
        return None

    def restore(self, conversation: Conversation, notes: Notes) -> Conversation:
        """Return a copy in which each reply that continues the prefill begins with it."""
        return structs.replace(
            conversation, messages=[self._open(each, notes) for each in conversation.messages]
        )

    def _open(self, message: Message, notes: Notes) -> Message:
        reasoning, closing_tag, answer = message.content.partition(self.closing_tag)
        if message.role != "assistant" or message.reasoning or not closing_tag:
            return message
        opening_tag = self.text.strip()
        is_opened = opening_tag in reasoning
        notes["replies that continue the template's prefill, given it"] += not is_opened
        if self.is_reserved and (not is_opened or reasoning.lstrip().startswith(opening_tag)):
            reasoning = reasoning.lstrip().removeprefix(opening_tag).strip()
            return structs.replace(message, reasoning=reasoning, content=answer.lstrip())
        return message if is_opened else structs.replace(message, content=self.text + message.content)
