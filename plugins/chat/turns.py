"""The rule for masks, for one reply: where it starts and stops, in the context that inference gives it."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from msgspec import structs

from headrace.errors import JobError
from headrace.plugins.chat.conversation import Message
from headrace.plugins.chat.template import ANSWER, CALL, QUESTION, RESULT, Refusal, Template, probe_tools
from headrace.tokenizer.vocabulary import Vocabulary, any_of

_FOLLOW_UP = Message("user", "Qz0again")
_HISTORY_END = "Qz0historyend"


class Turn(NamedTuple):
    text: str
    """The conversation through one reply."""
    start: int
    end: int
    """The reply is text[start:end], stop token included."""


class Turns:
    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        self.template = template
        self.complete: set[Hashable] = set()
        """The surroundings in which the template is known to leave nothing out. They change no output."""
        self._added = vocabulary.added
        self._tokens = any_of(token for token in vocabulary.added if not token.isspace())
        self._units = re.compile(rf"{self._tokens.pattern}|<[^<>\s]*>|\w+")
        self._reserved = any_of(vocabulary.reserved)
        self._declared = set(vocabulary.stops)
        self._openers: dict[bool, str] = {}
        """Where a template closes no reply: the next turn's first token, by whether the reply has calls."""
        try:
            self.stops = sorted(self._declared | self._closing_tokens())
        except Refusal as refusal:
            raise JobError(f"chat_template: it cannot render a plain conversation: {refusal}") from None
        self.stop = any_of(self.stops)

    def finished(self, messages: Sequence[Message], tools: str) -> str:
        """The text of a conversation that ends on a reply."""
        text = self.template.render(messages, tools)
        return text + self._openers[bool(messages[-1].calls)] if self._openers else text

    def last(self, messages: Sequence[Message], tools: str) -> Turn:
        """Renders the history with the generation prompt, and again through the last message."""
        prompt = self.template.render(messages[:-1], tools, prompt=True)
        text, start = self.finished(messages, tools), len(prompt)
        if not text.startswith(prompt):
            text, start = self._aligned(messages, tools, prompt, text)
        stop = self.stop.search(text, start)
        if stop is None:
            raise JobError(f"chat_template: it ends a reply without a stop token: {text[start:][-60:]!r}.")
        return Turn(text, start, stop.end())

    @cached_property
    def opening(self) -> str | None:
        """What stands between a user's text and a reply, if data cannot spell it."""
        turn = self.last([QUESTION, ANSWER], "")
        opening = turn.text[: turn.start].rpartition(QUESTION.content)[2]
        return opening if self._reserved.search(opening) else None

    def markers(self) -> set[str]:
        """The tokens that part turns, special or not. A pair such as `<think>` is markup, for data too."""
        found: set[str] = set()
        for opening in ([], [Message("system", "Qz0system")]):
            with suppress(Refusal):
                found.update(
                    self._tokens.findall(self.template.render([*opening, QUESTION, ANSWER, _FOLLOW_UP], ""))
                )
        closers = {token for token in self._added if token.startswith("</")}
        markup = closers | {token.replace("/", "", 1) for token in closers}
        return (found - markup).union(self.stops)

    def _aligned(self, messages: Sequence[Message], tools: str, prompt: str, text: str) -> tuple[str, int]:
        """The prompt has a prefill that the finished turn lacks, or another history. Its history counts."""
        before = structs.replace(messages[-2], content=messages[-2].content + _HISTORY_END)
        history = [*messages[:-2], before]
        prompt_tail = self.template.render(history, tools, prompt=True).rpartition(_HISTORY_END)[2]
        tail = self.finished([*history, messages[-1]], tools).rpartition(_HISTORY_END)[2]
        if not (prompt.endswith(prompt_tail) and text.endswith(tail) and len(tail) < len(text)):
            # A marker changes how a structured result is quoted. Then the texts themselves must part late.
            parting = self._parting(prompt, text)
            if parting < len(prompt) - len(prompt_tail) or len(prompt_tail) >= len(prompt):
                raise JobError("chat_template: a finished turn cannot be matched with its generation prompt.")
            return text, parting
        context = prompt[: len(prompt) - len(prompt_tail)]
        return context + tail, len(context) + self._parting(prompt_tail, tail)

    def _parting(self, first: str, second: str) -> int:
        """Where two texts part, moved back to the start of any token, tag or word that this would cut."""
        place = len(commonprefix([first, second]))  # noqa: RUF071  (these are not paths)
        for unit in self._units.finditer(first, max(place - 200, 0)):
            if unit.start() < place < unit.end():
                return unit.start()
        return place

    def _closing_tokens(self) -> set[str]:
        """The tokens with which this template ends replies. A base model does not declare them."""
        render = self.template.render
        text = render([QUESTION, ANSWER], "")
        if QUESTION.content not in text or ANSWER.content not in text:
            raise JobError("chat_template: it leaves out the text of a plain user or assistant message.")
        closing = text.rpartition(ANSWER.content)[2]
        between = closing
        with suppress(Refusal):
            between = _between(render([QUESTION, ANSWER, _FOLLOW_UP], "", prompt=True), ANSWER, _FOLLOW_UP)

        at_end = self._tokens.findall(closing)
        if not at_end:
            return self._find_openers(closing, between)
        # What closes a reply only at the very end, as a last EOS does, is no part of the turn.
        tokens = self._tokens.findall(closing[: self._parting(closing, between)]) or at_end
        always_prompts = render([QUESTION], "") == render([QUESTION], "", prompt=True)
        found = {next((t for t in tokens if t in self._declared), tokens[0 if always_prompts else -1])}

        with suppress(Refusal):
            _, called, tail = render([QUESTION, CALL], probe_tools()).rpartition("Qz0value")
            tokens = self._tokens.findall(tail) if called else []
            if tokens and not (found | self._declared).intersection(tokens):
                closer = tokens[-1]
                found.add(closer)
                # A token that also stands between two calls would end such a reply early.
                both = render([QUESTION, structs.replace(CALL, calls=CALL.calls * 2)], probe_tools())
                if closer in both.partition("Qz0value")[2].rpartition("Qz0value")[0]:
                    found.remove(closer)
        return found

    def _find_openers(self, closing: str, between: str) -> set[str]:
        opener = self._tokens.match(between, len(closing))
        if opener is None or not between.startswith(closing):
            raise JobError(
                f"chat_template: it ends a reply with {closing!r}, which holds no special token of this "
                "tokenizer, so a trained model could not stop. Use a template that was written for the model."
            )
        self._openers = {False: opener[0], True: opener[0]}
        with suppress(Refusal):
            called = self.template.render([QUESTION, CALL], probe_tools())
            answered = self.template.render([QUESTION, CALL, RESULT], probe_tools(), prompt=True)
            if answered.startswith(called) and (opener := self._tokens.match(answered, len(called))):
                self._openers[True] = opener[0]
        return set(self._openers.values())


def _between(text: str, first: Message, second: Message) -> str:
    return text.partition(first.content)[2].partition(second.content)[0]
