"""Detects a chat template that silently omits part of the data, such as tool calls or reasoning.

Training on the rest would teach the wrong thing, so an omission ends the job.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

from headrace.errors import JobError
from headrace.plugins.chat.conversation import Call, Message
from headrace.plugins.chat.probes import probe_tools
from headrace.plugins.chat.reply_finder import ReplyFinder
from headrace.plugins.chat.template import RenderError
from headrace.tokenizer.vocabulary import ESCAPE

_TAG = re.compile(r"<[^<>\s]*>")
_WORD = re.compile(r"[a-zA-Z0-9]+|[^\W\x00-\x7f]+")


def check_structure(finder: ReplyFinder, messages: Sequence[Message], tools: str) -> None:
    """Raise `JobError` if the template omits or misplaces part of a conversation that ends on a reply.

    The conversation is rendered with a unique sentinel in place of each text. The last reply's sentinels must
    appear in its span, and all others in the prompt before it.
    """
    probes = [_replace_with_sentinels(index, message) for index, message in enumerate(messages)]
    with suppress(RenderError):  # a template that inspects content may reject a sentinel
        text, start, end = finder.find_last(probes, probe_tools("Qz0tool") if tools else "")
        prompt, target = text[:start], text[start:end]
        for sentinel, description in _required_sentinels(probes[-1], is_target=True):
            if sentinel not in target:
                _raise_omission(description)
        if tools and "Qz0tool" not in prompt:
            _raise_omission("the list of tools (`tool_list: drop` trains without it)")
        for message in probes[:-1]:
            for sentinel, description in _required_sentinels(message, is_target=False):
                if sentinel in target:
                    raise JobError(f"chat_template: it puts {description} inside a later reply.")
                if sentinel not in prompt:
                    _raise_omission(description)


def check_reply(reply: Message, target: str) -> None:
    """Raise `JobError` unless `target`, the reply as rendered, has every word of its content in order.

    Only words are compared, because a template may trim, quote or tag the text.
    """
    if reply.content.strip() in target:
        return
    position = 0
    target = target.replace(ESCAPE, "")
    for word in _WORD.findall(_TAG.sub(" ", reply.content.replace(ESCAPE, ""))):
        position = target.find(word, position)
        if position < 0:
            _raise_omission(f"part of a reply's text (from {word!r} on)")


def _replace_with_sentinels(index: int, message: Message) -> Message:
    """Return a copy without images, with a sentinel as its text, its reasoning and each call's argument."""
    calls = [
        Call(call.name, f'{{"Qz0key":"Qz{index}call{call_index}z"}}', call.id)
        for call_index, call in enumerate(message.calls)
    ]
    content = f"Qz{index}textz" if message.content.strip() else ""
    reasoning = f"Qz{index}whyz" if message.reasoning else ""
    return Message(message.role, content, reasoning, tuple(calls), message.call_id, message.name)


def _required_sentinels(message: Message, *, is_target: bool) -> Iterator[tuple[str, str]]:
    """Yield each sentinel of a message that must be rendered, with its description for an error.

    From the history, a template may drop reasoning, and the text beside a call.
    """
    for call_index, call in enumerate(message.calls):
        argument_value = call.arguments.split('"')[3]
        yield argument_value, "a message's second call" if call_index else "tool calls"
    if message.content and not message.calls:
        yield message.content, f"a {message.role} message"
    if is_target and message.content and message.calls:
        yield message.content, "the text of a reply that also has calls"
    if is_target and message.reasoning:
        yield message.reasoning, "reasoning (`reasoning: drop` trains without it)"


def _raise_omission(description: str) -> NoReturn:
    raise JobError(f"the chat template leaves out {description}. Set `chat_template` to one that renders it.")
