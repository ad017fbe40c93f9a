"""Renders conversations, giving a template its messages in the form that it expects.

That form is found by trying, so there is no list of known templates.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Literal, get_args

import jinja2
import msgspec

from headrace.errors import JobError
from headrace.plugins.chat.conversation import IMAGE, Call, Image, Message
from headrace.plugins.chat.jinja import compile_template, sought_strings
from headrace.store.hashing import digest
from headrace.tokenizer.vocabulary import ESCAPE

_NoContent = Literal["absent", "null", "empty"]

_NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")
_ASCII_ESCAPE = json.dumps(ESCAPE)[1:-1]

QUESTION = Message("user", "Qz0question")
ANSWER = Message("assistant", "Qz0answer")
CALL = Message("assistant", calls=(Call("Qz0function", '{"Qz0key":"Qz0value"}', "Qz0callid"),))
RESULT = Message("tool", "Qz0result", call_id="Qz0callid", name="Qz0function")


def probe_tools(name: str = "Qz0function") -> str:
    key = {"type": "string", "description": "A value."}
    parameters = {"type": "object", "properties": {"Qz0key": key}, "required": ["Qz0key"]}
    function = {"name": name, "description": "A function.", "parameters": parameters}
    return json.dumps([{"type": "function", "function": function}])


class Refusal(Exception):
    """The template raised on a conversation."""


@dataclass(frozen=True)
class _Form:
    parts: bool = False
    no_content: _NoContent = "empty"
    arguments_as_text: bool = False
    nine_character_ids: bool = False
    reasoning_key: str = "reasoning_content"
    image_token: str | None = None
    """What stands for an image in the text, for a template that takes no image parts."""


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any], today: date, image_token: str = "") -> None:
        try:
            self._compiled = compile_template(source, today, {"documents": None, **variables})
        except jinja2.TemplateSyntaxError as error:
            raise JobError(
                f"chat_template: line {error.lineno} is not valid Jinja: {error.message}"
            ) from None
        self._image_token = image_token
        self.sought = sought_strings(source)

    def render(self, messages: Sequence[Message], tools: str, *, prompt: bool = False) -> str:
        """`prompt` adds the generation prompt."""
        return self._render(self._form, messages, tools, prompt)

    def remapped_ids(self, messages: Sequence[Message]) -> int:
        if not self._form.nine_character_ids:
            return 0
        return sum(_nine(call.id) != call.id for message in messages for call in message.calls)

    def _render(self, form: _Form, messages: Sequence[Message], tools: str, prompt: bool) -> str:
        listed = [_as_dict(form, message) for message in messages]
        try:
            text = self._compiled(messages=listed, tools=_tools(tools), add_generation_prompt=prompt)
        except MemoryError:  # it says nothing of the record
            raise
        except Exception as error:
            raise Refusal(str(error) or type(error).__name__) from None
        return text.replace(_ASCII_ESCAPE, ESCAPE)

    @cached_property
    def _form(self) -> _Form:
        plain = [_Form(), _Form(parts=True)]
        form = self._first(plain, [QUESTION, ANSWER], "", [QUESTION.content, ANSWER.content]) or plain[0]
        if self._image_token:
            pictured = Message("user", IMAGE + QUESTION.content, images=(Image(""),))
            shown = self._first([form], [pictured, ANSWER], "", [self._image_token])
            form = shown or replace(form, image_token=self._image_token)

        calling = [
            replace(form, no_content=content, arguments_as_text=text)
            for text, content in product((False, True), get_args(_NoContent))
        ]
        tools, arguments = probe_tools(), ["Qz0key", "Qz0value"]
        calling = [each for each in calling if self._first([each], [QUESTION, CALL], tools, arguments)]
        answered = [QUESTION, CALL, RESULT, ANSWER]
        form = self._first(calling, answered, tools, [RESULT.content]) or next(iter(calling), form)

        short = Message("assistant", calls=(Call("Qz0function", "{}", "call_7"),))
        ids = [form, replace(form, nine_character_ids=True)]
        form = self._first(ids, [QUESTION, short], tools, []) or form

        keys = [replace(form, reasoning_key=key) for key in ("reasoning_content", "thinking", "reasoning")]
        for reply in (ANSWER, CALL):  # some templates show reasoning only before a call
            thoughtful = msgspec.structs.replace(reply, reasoning="Qz0thought")
            if found := self._first(
                keys, [QUESTION, thoughtful], tools if reply.calls else "", ["Qz0thought"]
            ):
                return found
        return form

    def _first(
        self, forms: Iterable[_Form], messages: list[Message], tools: str, seen: list[str]
    ) -> _Form | None:
        """The first form in which `seen` shows, neither as a Python value nor encoded twice."""
        for form in forms:
            try:
                text = self._render(form, messages, tools, False)
            except Refusal:
                continue
            reply = text.rpartition(QUESTION.content)[2]
            garbled = any(mark in reply for mark in ("{'Qz0key", '\\"Qz0key', "'Qz0answer'", "None"))
            if all(string in text for string in seen) and not garbled:
                return form
        return None


def _as_dict(form: _Form, message: Message) -> dict[str, Any]:
    result: dict[str, Any] = {"role": message.role, "content": _content(form, message)}
    if message.reasoning:
        result[form.reasoning_key] = message.reasoning
    if message.name:
        result["name"] = message.name
    if message.call_id:
        result["tool_call_id"] = _nine(message.call_id) if form.nine_character_ids else message.call_id
    if message.calls:
        result["tool_calls"] = [_call_as_dict(form, call) for call in message.calls]
        if not message.content and form.no_content == "null":
            result["content"] = None
        elif not message.content and form.no_content == "absent":
            del result["content"]
    return result


def _content(form: _Form, message: Message) -> Any:
    text = message.content
    if message.images and form.image_token is None:
        pieces = filter(None, re.split(f"({IMAGE})", text))
        return [{"type": "image"} if each == IMAGE else {"type": "text", "text": each} for each in pieces]
    if message.images and form.image_token:
        text = text.replace(IMAGE, form.image_token)
    return [{"type": "text", "text": text}] if form.parts else text


def _call_as_dict(form: _Form, call: Call) -> dict[str, Any]:
    arguments = msgspec.json.decode(call.arguments)
    if form.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = _nine(call.id) if form.nine_character_ids else call.id
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _nine(call_id: str) -> str:
    return call_id if _NINE_CHARACTERS.fullmatch(call_id) else digest(call_id.encode())[:9]


@lru_cache(maxsize=64)
def _tools(text: str) -> Any:
    """Shared between renderings, which is safe because the sandbox lets no template change its data."""
    return msgspec.json.decode(text) if text else None
