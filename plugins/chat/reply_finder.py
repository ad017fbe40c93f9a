"""Finds where one reply starts and stops in a chat template's output. `masks.py` has the whole algorithm."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from msgspec import structs

from headrace.errors import JobError
from headrace.plugins.chat.conversation import Message
from headrace.plugins.chat.prefill import Prefill
from headrace.plugins.chat.probes import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, SYSTEM, probe_tools
from headrace.plugins.chat.template import ChatTemplate, RenderError
from headrace.tokenizer.vocabulary import Vocabulary, compile_literals

_HISTORY_END = "Qz0historyend"


class ReplySpan(NamedTuple):
    """A reply in a rendered conversation. The reply is `text[start:end]`, including its stop token."""

    text: str
    """The conversation, at least through this reply."""
    start: int
    end: int


class ReplyFinder:
    """Locates replies for one chat template and tokenizer.

    The constructor probes the template for its stop tokens, and raises `JobError` if it has none. An instance
    holds nothing that changes the output, so parts may share it.
    """

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self.template = template
        self.checked_contexts: set[Hashable] = set()
        """The context keys in which the template is known to omit nothing. They only save repeated checks."""
        self._added_tokens = vocabulary.added
        self._token_pattern = compile_literals(token for token in vocabulary.added if not token.isspace())
        self._unsplittable_pattern = re.compile(rf"{self._token_pattern.pattern}|<[^<>\s]*>|\w+")
        self._reserved_pattern = compile_literals(vocabulary.reserved)
        self._reserved = vocabulary.reserved
        self._declared_stops = set(vocabulary.stops)
        self._next_turn_tokens: dict[bool, str] = {}
        """For a template that does not close replies, the next turn's first token, which serves as the stop
        token. The key is whether the reply has calls."""
        try:
            self.stop_tokens = sorted(self._declared_stops | self._probe_stop_tokens())
        except RenderError as error:
            raise JobError(f"chat_template: it cannot render a plain conversation: {error}") from None
        self.stop_pattern = compile_literals(self.stop_tokens)

    def render_through_reply(self, messages: Sequence[Message], tools: str) -> str:
        """Render a conversation that ends on a reply, adding a stop token if the template closes no reply."""
        text = self.template.render(messages, tools)
        return text + self._next_turn_tokens[bool(messages[-1].calls)] if self._next_turn_tokens else text

    def find_last(self, messages: Sequence[Message], tools: str) -> ReplySpan:
        """Return the span of the last message: from the end of its generation prompt through a stop token."""
        prompt = self.template.render(messages[:-1], tools, add_generation_prompt=True)
        text = self.render_through_reply(messages, tools)
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._align_with_prompt(messages, tools, prompt, text)
        stop = self.stop_pattern.search(text, start)
        if stop is None:
            raise JobError(f"chat_template: it ends a reply without a stop token: {text[start:][-60:]!r}.")
        return ReplySpan(text, start, stop.end())

    @cached_property
    def reply_header(self) -> str | None:
        """The text between a user's message and a reply, or None if data could forge it.

        Data cannot forge a header that holds a reserved token, since those are escaped.
        """
        span = self.find_last([QUESTION, ANSWER], "")
        header = span.text[: span.start].rpartition(QUESTION.content)[2]
        return header if self._reserved_pattern.search(header) else None

    @cached_property
    def prefill(self) -> Prefill | None:
        """The reasoning tag that the generation prompt leaves open, if any."""
        with suppress(RenderError):
            return Prefill.find(
                self.template.render([QUESTION], "", add_generation_prompt=True), self._reserved
            )
        return None

    def find_turn_markers(self) -> set[str]:
        """Return the added tokens that delimit turns, special or not, and the stop tokens.

        Paired tags such as `<think>` and `</think>` do not count as delimiters, because data may use them.
        """
        tokens: set[str] = set()
        for system in ([], [SYSTEM]):
            with suppress(RenderError):
                text = self.template.render([*system, QUESTION, ANSWER, FOLLOW_UP], "")
                tokens.update(self._token_pattern.findall(text))
        closing_tags = {token for token in self._added_tokens if token.startswith("</")}
        paired_tags = closing_tags | {token.replace("/", "", 1) for token in closing_tags}
        return (tokens - paired_tags).union(self.stop_tokens)

    def _align_with_prompt(
        self, messages: Sequence[Message], tools: str, prompt: str, text: str
    ) -> tuple[str, int]:
        """Return the text to train on and the reply's start, where `text` does not begin with `prompt`.

        Either the prompt ends on a prefill that the finished turn lacks, or the two show the history
        differently. Both are rendered again with a sentinel at the end of the history, which splits each into
        a history and a tail. The result is the prompt's history, as at inference, followed by the finished
        turn's tail. The reply starts where the two tails diverge.
        """
        with_sentinel = structs.replace(messages[-2], content=messages[-2].content + _HISTORY_END)
        history = [*messages[:-2], with_sentinel]
        prompt_tail = self.template.render(history, tools, add_generation_prompt=True).rpartition(
            _HISTORY_END
        )[2]
        text_tail = self.render_through_reply([*history, messages[-1]], tools).rpartition(_HISTORY_END)[2]
        history_length = len(prompt) - len(prompt_tail)
        if not (prompt.endswith(prompt_tail) and text.endswith(text_tail) and len(text_tail) < len(text)):
            # The sentinel changed the rendering, as it does when a template quotes a structured tool result.
            # The original texts will do if they agree on the whole history.
            start = self._find_divergence(prompt, text)
            if start < history_length or history_length <= 0:
                raise JobError("chat_template: a finished turn cannot be matched with its generation prompt.")
            return text, start
        return prompt[:history_length] + text_tail, history_length + self._find_divergence(
            prompt_tail, text_tail
        )

    def _find_divergence(self, first: str, second: str) -> int:
        """Return where two texts first differ, moved back so that it splits no added token, tag or word."""
        position = len(commonprefix([first, second]))  # noqa: RUF071  (these are not paths)
        for match in self._unsplittable_pattern.finditer(first, max(position - 200, 0)):
            if match.start() < position < match.end():
                return match.start()
        return position

    def _probe_stop_tokens(self) -> set[str]:
        """Return the tokens with which the template ends replies. A base model does not declare them."""
        render = self.template.render
        text = render([QUESTION, ANSWER], "")
        if QUESTION.content not in text or ANSWER.content not in text:
            raise JobError("chat_template: it leaves out the text of a plain user or assistant message.")
        after_last_reply = text.rpartition(ANSWER.content)[2]
        between_turns = after_last_reply
        with suppress(RenderError):
            longer_text = render([QUESTION, ANSWER, FOLLOW_UP], "", add_generation_prompt=True)
            between_turns = longer_text.partition(ANSWER.content)[2].partition(FOLLOW_UP.content)[0]

        final_tokens = self._token_pattern.findall(after_last_reply)
        if not final_tokens:
            self._next_turn_tokens = self._probe_next_turn_tokens(after_last_reply, between_turns)
            return set(self._next_turn_tokens.values())
        # A token that follows only the last reply, such as a final EOS, is not part of the turn.
        after_every_reply = after_last_reply[: self._find_divergence(after_last_reply, between_turns)]
        candidates = self._token_pattern.findall(after_every_reply) or final_tokens
        # If the template always adds a generation prompt, the later candidates belong to that prompt.
        always_prompts = render([QUESTION], "") == render([QUESTION], "", add_generation_prompt=True)
        fallback = candidates[0] if always_prompts else candidates[-1]
        stops = {next((token for token in candidates if token in self._declared_stops), fallback)}

        # A reply with calls may end on a token of its own.
        with suppress(RenderError):
            _, argument, after_call = render([QUESTION, CALL], probe_tools()).rpartition("Qz0value")
            candidates = self._token_pattern.findall(after_call) if argument else []
            if candidates and not (stops | self._declared_stops).intersection(candidates):
                call_stop = candidates[-1]
                stops.add(call_stop)
                # A token that also stands between two calls would end such a reply early.
                two_calls = render([QUESTION, structs.replace(CALL, calls=CALL.calls * 2)], probe_tools())
                if call_stop in two_calls.partition("Qz0value")[2].rpartition("Qz0value")[0]:
                    stops.remove(call_stop)
        return stops

    def _probe_next_turn_tokens(self, after_last_reply: str, between_turns: str) -> dict[bool, str]:
        """Return `_next_turn_tokens` for a template that closes no reply, such as GLM's."""
        match = self._token_pattern.match(between_turns, len(after_last_reply))
        if match is None or not between_turns.startswith(after_last_reply):
            raise JobError(
                f"chat_template: it ends a reply with {after_last_reply!r}, which holds no special token of "
                "this tokenizer, so a trained model could not stop. Use a template that was written for the "
                "model."
            )
        tokens = {False: match[0], True: match[0]}
        with suppress(RenderError):
            with_call = self.template.render([QUESTION, CALL], probe_tools())
            with_result = self.template.render(
                [QUESTION, CALL, RESULT], probe_tools(), add_generation_prompt=True
            )
            match = self._token_pattern.match(with_result, len(with_call))
            if match and with_result.startswith(with_call):
                tokens[True] = match[0]
        return tokens
