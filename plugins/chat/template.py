"""Renders conversations with a chat template, passing the messages in the format that the template expects.

Templates disagree on that format. It is detected by rendering probes, so there is no list of known templates.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Literal, get_args

import jinja2
import msgspec

from headrace.errors import JobError
from headrace.plugins.chat.conversation import IMAGE, Call, Image, Message
from headrace.plugins.chat.jinja import compile_stream, compile_template, find_markup
from headrace.plugins.chat.probes import ANSWER, CALL, QUESTION, RESULT, probe_tools
from headrace.plugins.chat.tracing import Pieces, Trace, TracingSandbox, UntraceableError, list_pieces
from headrace.store.hashing import digest
from headrace.tokenizer.vocabulary import ESCAPE

_MissingContent = Literal["absent", "null", "empty"]

_NINE_CHARACTER_ID = re.compile(r"[a-zA-Z0-9]{9}")

ESCAPE_IN_JSON = json.dumps(ESCAPE)[1:-1]
"""What `tojson(ensure_ascii=True)` makes of `ESCAPE`. The encoder would not recognise it in that form."""

_SIGNS_OF_WRONG_FORMAT = ("{'Qz0key", '\\"Qz0key', "'Qz0answer'", "None")
"""What a probe shows if the template printed a Python value, or encoded JSON twice."""


class RenderError(Exception):
    """The chat template raised an exception on a conversation."""


@dataclass(frozen=True)
class _MessageFormat:
    """The way in which a template wants its messages."""

    has_content_parts: bool = False
    """Whether `content` is a list of typed parts instead of a string."""
    missing_content: _MissingContent = "empty"
    """What `content` is in a reply that has only tool calls."""
    needs_json_arguments: bool = False
    """Whether a call's arguments are JSON text instead of a dictionary."""
    needs_nine_character_ids: bool = False
    """Whether a call's id must be nine letters or digits, as in Mistral's templates."""
    reasoning_key: str = ""
    """The key under which the template shows a reply's reasoning. Empty if no probe showed any."""
    image_token: str | None = None
    """The token to write into the text for each image, if the template takes no image parts."""


class ChatTemplate:
    """A compiled Jinja chat template. `image_token` is the processor's, or empty for a text-only model."""

    def __init__(self, source: str, variables: Mapping[str, Any], today: date, image_token: str = "") -> None:
        self._arguments = source, today, {"documents": None, **variables}
        try:
            self._compiled = compile_template(*self._arguments)
        except jinja2.TemplateSyntaxError as error:
            raise JobError(
                f"chat_template: line {error.lineno} is not valid Jinja: {error.message}"
            ) from None
        self._image_token = image_token
        self.markup = find_markup(source)
        """The strings that the template may look for in messages, such as `</think>`."""

    def render(self, messages: Sequence[Message], tools: str, *, add_generation_prompt: bool = False) -> str:
        """Return the text, as `apply_chat_template(tokenize=False)` does, or raise `RenderError`."""
        return self._render(self._format, messages, tools, add_generation_prompt)

    def trace(self, messages: Sequence[Message], tools: str) -> tuple[Pieces, bool] | None:
        """Return what `render` gives for any plain texts, and whether they must also be stripped.

        Return None if the template does more with the texts than `tracing.py` can follow.
        """
        trace = Trace(self.markup)
        stand_ins: list[Any] = list(map(trace.stand_in, range(len(messages))))
        dicts = [
            _format_message(self._format, msgspec.structs.replace(message, content=stand_in))
            for message, stand_in in zip(messages, stand_ins, strict=True)
        ]
        variables = {"messages": dicts, "tools": _decode_tools(tools), "add_generation_prompt": False}
        try:
            pieces = tuple(piece for output in self._traced(variables) for piece in list_pieces(output))
        except (UntraceableError, Exception):
            return None
        return tuple(piece for piece in pieces if piece != ""), trace.needs_stripped_texts

    @cached_property
    def _traced(self) -> Callable[[dict[str, Any]], Iterator[Any]]:
        return compile_stream(TracingSandbox(), *self._arguments)

    @property
    def shows_reasoning(self) -> bool:
        return bool(self._format.reasoning_key)

    def count_remapped_ids(self, messages: Sequence[Message]) -> int:
        """Return how many calls get another id in `render`, because the template demands nine characters."""
        if not self._format.needs_nine_character_ids:
            return 0
        return sum(_to_nine_characters(call.id) != call.id for message in messages for call in message.calls)

    def _render(
        self, fmt: _MessageFormat, messages: Sequence[Message], tools: str, add_generation_prompt: bool
    ) -> str:
        dicts = [_format_message(fmt, message) for message in messages]
        try:
            text = self._compiled(
                messages=dicts, tools=_decode_tools(tools), add_generation_prompt=add_generation_prompt
            )
        except (MemoryError, JobError):  # not the record's fault, so it must not be dropped for it
            raise
        except Exception as error:
            raise RenderError(str(error) or type(error).__name__) from None
        return text.replace(ESCAPE_IN_JSON, ESCAPE)

    @cached_property
    def _format(self) -> _MessageFormat:
        """The template's message format, detected one aspect at a time.

        Where no candidate works, the default stays. `omissions.py` reports it if the data needs that aspect.
        """
        # Content as a string, or as parts.
        candidates = [_MessageFormat(), _MessageFormat(has_content_parts=True)]
        expected = [QUESTION.content, ANSWER.content]
        fmt = self._find_format(candidates, [QUESTION, ANSWER], "", expected) or candidates[0]

        # Images as parts, or as tokens in the text.
        if self._image_token:
            with_image = Message("user", IMAGE + QUESTION.content, images=(Image(""),))
            if not self._find_format([fmt], [with_image, ANSWER], "", [self._image_token]):
                fmt = replace(fmt, image_token=self._image_token)

        # Tool calls. Of the formats that show a call, prefer one that also shows its result.
        tools = probe_tools()
        candidates = [
            replace(fmt, missing_content=missing_content, needs_json_arguments=as_json)
            for as_json, missing_content in product((False, True), get_args(_MissingContent))
        ]
        candidates = [
            candidate
            for candidate in candidates
            if self._find_format([candidate], [QUESTION, CALL], tools, ["Qz0key", "Qz0value"])
        ]
        if candidates:
            with_result = [QUESTION, CALL, RESULT, ANSWER]
            fmt = self._find_format(candidates, with_result, tools, [RESULT.content]) or candidates[0]

        # Call ids of any length, or of nine characters.
        with_short_id = Message("assistant", calls=(Call("Qz0function", "{}", "call_7"),))
        candidates = [fmt, replace(fmt, needs_nine_character_ids=True)]
        fmt = self._find_format(candidates, [QUESTION, with_short_id], tools, []) or fmt

        # The key for reasoning. Some templates show reasoning only before a call.
        candidates = [
            replace(fmt, reasoning_key=key) for key in ("reasoning_content", "thinking", "reasoning")
        ]
        for reply, reply_tools in ((ANSWER, ""), (CALL, tools)):
            with_reasoning = msgspec.structs.replace(reply, reasoning="Qz0thought")
            if match := self._find_format(
                candidates, [QUESTION, with_reasoning], reply_tools, ["Qz0thought"]
            ):
                return match
        return fmt

    def _find_format(
        self, candidates: Iterable[_MessageFormat], messages: list[Message], tools: str, expected: list[str]
    ) -> _MessageFormat | None:
        """Return the first format in which the probe renders cleanly and shows all of `expected`."""
        for fmt in candidates:
            try:
                text = self._render(fmt, messages, tools, False)
            except RenderError:
                continue
            reply = text.rpartition(QUESTION.content)[2]
            is_garbled = any(sign in reply for sign in _SIGNS_OF_WRONG_FORMAT)
            if all(string in text for string in expected) and not is_garbled:
                return fmt
        return None


def _format_message(fmt: _MessageFormat, message: Message) -> dict[str, Any]:
    """Return the dictionary that the template gets for a message."""
    content = _format_content(fmt, message) if message.images or fmt.has_content_parts else message.content
    result: dict[str, Any] = {"role": message.role, "content": content}
    if message.reasoning:
        result[fmt.reasoning_key or "reasoning_content"] = message.reasoning
    if message.name:
        result["name"] = message.name
    if message.call_id:
        call_id = message.call_id
        result["tool_call_id"] = _to_nine_characters(call_id) if fmt.needs_nine_character_ids else call_id
    if message.calls:
        result["tool_calls"] = [_format_call(fmt, call) for call in message.calls]
        if not message.content and fmt.missing_content == "null":
            result["content"] = None
        elif not message.content and fmt.missing_content == "absent":
            del result["content"]
    return result


def _format_content(fmt: _MessageFormat, message: Message) -> str | list[dict[str, str]]:
    text = message.content
    if message.images and fmt.image_token is None:
        pieces = filter(None, re.split(f"({IMAGE})", text))
        return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    if message.images and fmt.image_token:
        text = text.replace(IMAGE, fmt.image_token)
    return [{"type": "text", "text": text}] if fmt.has_content_parts else text


def _format_call(fmt: _MessageFormat, call: Call) -> dict[str, Any]:
    arguments = msgspec.json.decode(call.arguments)
    if fmt.needs_json_arguments:
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = _to_nine_characters(call.id) if fmt.needs_nine_character_ids else call.id
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _to_nine_characters(call_id: str) -> str:
    """Return an id of nine letters or digits. A hash is used, so that a call and its result still match."""
    return call_id if _NINE_CHARACTER_ID.fullmatch(call_id) else digest(call_id.encode())[:9]


@lru_cache(maxsize=64)
def _decode_tools(text: str) -> Any:
    """Decode `Conversation.tools`. Renderings can share the result, as the sandbox forbids changing it."""
    return msgspec.json.decode(text) if text else None
