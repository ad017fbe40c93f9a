"""Finds what a template leaves out without saying so. Training on the rest would teach the wrong thing."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

from headrace.errors import JobError
from headrace.plugins.chat.conversation import Call, Message
from headrace.plugins.chat.template import Refusal, probe_tools
from headrace.plugins.chat.turns import Turns
from headrace.tokenizer.vocabulary import ESCAPE

_TAG = re.compile(r"<[^<>\s]*>")
_WORD = re.compile(r"[a-zA-Z0-9]+|[^\W\x00-\x7f]+")


def check_structure(turns: Turns, messages: Sequence[Message], tools: str) -> None:
    """Renders the last reply of a conversation of the same shape, with a marker for each string."""
    marked = [_marked(place, message) for place, message in enumerate(messages)]
    with suppress(Refusal):  # a template that inspects content can refuse a marker
        text, start, end = turns.last(marked, probe_tools("Qz0tool") if tools else "")
        context, target = text[:start], text[start:end]
        for marker, what in _markers(marked[-1], replying=True):
            if marker not in target:
                _fail(what)
        if tools and "Qz0tool" not in context:
            _fail("the list of tools (`tool_list: drop` trains without it)")
        for message in marked[:-1]:
            for marker, what in _markers(message, replying=False):
                if marker in target:
                    raise JobError(f"chat_template: it puts {what} inside a later reply.")
                if marker not in context:
                    _fail(what)


def check_reply(reply: Message, target: str) -> None:
    """A template may trim, quote or tag a reply's text, but every word must be there, in order."""
    if reply.content.strip() in target:
        return
    place = 0
    target = target.replace(ESCAPE, "")
    for word in _WORD.findall(_TAG.sub(" ", reply.content.replace(ESCAPE, ""))):
        place = target.find(word, place)
        if place < 0:
            _fail(f"part of a reply's text (from {word!r} on)")


def _marked(place: int, message: Message) -> Message:
    calls = [
        Call(call.name, f'{{"Qz0key":"Qz{place}call{number}z"}}', call.id)
        for number, call in enumerate(message.calls)
    ]
    content, reasoning = message.content.strip() and f"Qz{place}textz", message.reasoning and f"Qz{place}whyz"
    return Message(message.role, content, reasoning, tuple(calls), message.call_id, message.name)


def _markers(message: Message, *, replying: bool) -> Iterator[tuple[str, str]]:
    """What must show. From the history, a template may drop reasoning, and the text beside a call."""
    for number, call in enumerate(message.calls):
        yield call.arguments.split('"')[3], "a message's second call" if number else "tool calls"
    if message.content and not message.calls:
        yield message.content, f"a {message.role} message"
    if replying and message.content and message.calls:
        yield message.content, "the text of a reply that also has calls"
    if replying and message.reasoning:
        yield message.reasoning, "reasoning (`reasoning: drop` trains without it)"


def _fail(what: str) -> NoReturn:
    raise JobError(f"the chat template leaves out {what}. Set `chat_template` to one that renders it.")
