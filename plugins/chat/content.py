"""Builds a message from its content, which is a text or a list of parts. Vendors add their types of part."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import IMAGE, Image, Message
from headrace.plugins.chat.placeholders import read_image_source
from headrace.plugins.chat.signals import read_weight
from headrace.plugins.chat.tools import read_call, read_calls
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_value, parse_text

PartReader = Callable[[RawObject, "MessageBuilder"], None]
"""Pops a part's keys, and adds what they say to the message."""

_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")


class MessageBuilder:
    """Collects the parts of one raw message. `where` names it in errors.

    `readers` has a function for each `type` of part. A part without one is known by one of its keys.
    """

    def __init__(self, message: Message, readers: Mapping[str, PartReader], where: str, notes: Notes) -> None:
        self.message = message
        self.where = where
        self.notes = notes
        self.results: list[Message] = []
        """The tool results among the parts. Each is a message of its own, before this one."""
        self.is_streamed = False
        """Whether the parts may be cut anywhere, as those of Gemini's replies are."""
        self._readers = readers
        self._is_sentence_open = False

    def read_content(self, owner: RawObject, key: str) -> None:
        """Pop the content under `key`, and add it. A tool's result may also be any structured data."""
        content = owner.pop(key, None)
        if self.message.role == "tool" and _is_structured(content):
            self.add_text(to_json_text(content))
        elif isinstance(content, list):
            self.read_parts(owner, key, content)
        else:
            self.add_text(parse_text(content, f"{self.where}'s content"))

    def read_parts(self, owner: RawObject, key: str, parts: list[Any]) -> None:
        """Add the parts that were popped from `owner` under `key`."""
        for value in parts:
            if isinstance(value, str):
                self.add_text(value)
                continue
            if not isinstance(value, dict):
                raise self.refuse(f"a part that is {describe_value(value)}")
            part = owner.open(value, key, "[]")
            part_type = str(part.pop("type", None) or part.find(self._readers))
            if part_type not in self._readers:
                name = (
                    f"of type {part_type!r}"
                    if part_type != "None"
                    else f"with {', '.join(part) or 'no keys'}"
                )
                raise self.refuse(f"a part {name}")
            if read_weight(part, self.where) not in (None, self.message.weight) and self.message.is_trained:
                raise Invalid(
                    "bad weight", f"{self.where} masks or weights one part. Do so for a whole reply"
                )
            self._readers[part_type](part, self)

    def add_text(self, text: str, *, is_fragment: bool = False) -> None:
        """Add a text. A fragment, such as a cited phrase, runs on from the last text into the next."""
        content = self.message.content
        runs_on = is_fragment or self._is_sentence_open or (content.endswith(IMAGE) and self.message.images)
        if self.is_streamed and not (content.endswith((".", "!", "?", ":")) and text[:1].isupper()):
            runs_on = True
        self.message.content = content + text if runs_on else join_texts(content, text)
        if content and len(self.message.content) > len(content) + len(text):
            self.notes["text parts joined by a line break"] += 1
        self._is_sentence_open = is_fragment

    def add_reasoning(self, text: str) -> None:
        self.message.reasoning = join_texts(self.message.reasoning, text)

    def add_image(self, source: str) -> None:
        if self.message.role == "assistant":
            raise self.refuse("an image, and a reply can have none")
        self.message.content += IMAGE
        self.message.images += (Image(source),)

    def add_call(self, call: RawObject) -> None:
        self.message.calls += (read_call(call, self.where, self.notes),)

    def start_result(self, call_id: str, name: str = "") -> "MessageBuilder":
        """Add a tool's result, and return the builder for its content."""
        self.results.append(Message("tool", call_id=call_id, name=name))
        return MessageBuilder(self.results[-1], self._readers, self.where, self.notes)

    def skip_encrypted_reasoning(self, part: RawObject, key: str) -> None:
        self.notes["blocks of encrypted reasoning, left out"] += bool(part.pop(key, None))

    def refuse(self, content: str) -> Invalid:
        """Return the error for content that a conversation cannot hold."""
        return Invalid("unsupported content", f"{self.where} has {content}")


def join_texts(first: str, second: str) -> str:
    """Join two texts. Where no white space would separate them, a line break does."""
    needs_break = first[-1:].strip() and second[:1].strip()
    return f"{first}\n{second}" if needs_break else first + second


def to_json_text(content: Any) -> str:
    """Return JSON on one line, with a space after each comma and colon."""
    return msgspec.json.format(msgspec.json.encode(content), indent=0).decode()


def _is_structured(content: Any) -> bool:
    """Return whether a tool's result is structured data, as opposed to text or a list of content parts."""
    if isinstance(content, list):
        part_types = (*_TEXT_TYPES, *_IMAGE_TYPES)
        return not content or not all(
            isinstance(part, dict) and part.get("type") in part_types for part in content
        )
    return isinstance(content, dict | bool)


def _read_text(part: RawObject, builder: MessageBuilder) -> None:
    key = part.find(("text", "value", "content", "refusal", *_TEXT_TYPES))
    if key is None:
        raise builder.refuse("a part that holds no text")
    part.discard("thought_signature")
    if part.pop("thought", None):  # Gemini's mark of reasoning
        builder.add_reasoning(part.pop_text(key))
    else:
        part.discard_empty("citations", "annotations", "logprobs")
        builder.add_text(part.pop_text(key), is_fragment="citations" in part)


def _read_reasoning(part: RawObject, builder: MessageBuilder) -> None:
    part.discard("signature", "id", "index", "format", "closed")
    while key := part.find(
        ("text", "value", "thinking", "reasoning", "reasoning_content", "content", "summary")
    ):
        if isinstance(part[key], list):  # Mistral's chunks, or OpenAI's summaries
            for chunk in part.pop_objects(key):
                chunk.discard("type")
                builder.add_reasoning(chunk.pop_text("text"))
        else:
            builder.add_reasoning(part.pop_text(key))
        if builder.message.reasoning:
            break
    part.discard_empty("summary")
    builder.skip_encrypted_reasoning(part, "encrypted_content")


def _read_encrypted_reasoning(part: RawObject, builder: MessageBuilder) -> None:
    part.discard("id", "index", "format")
    builder.skip_encrypted_reasoning(part, "data")


def _read_image(part: RawObject, builder: MessageBuilder) -> None:
    builder.add_image(read_image_source(part))


def _read_call(part: RawObject, builder: MessageBuilder) -> None:
    if key := part.find(("text", "value", "tool_call")):
        builder.message.calls += read_calls(part, key, builder.where, builder.notes)
    else:
        builder.add_call(part)


COMMON_PARTS: dict[str, PartReader] = {
    **dict.fromkeys((*_TEXT_TYPES, "refusal", "value"), _read_text),
    **dict.fromkeys(("reasoning", "thinking", "reasoning.text", "reasoning.summary"), _read_reasoning),
    **dict.fromkeys(("redacted_thinking", "reasoning.encrypted"), _read_encrypted_reasoning),
    **dict.fromkeys(_IMAGE_TYPES, _read_image),
    "reasoning_content": _read_reasoning,
    "tool_call": _read_call,
}
"""The types of part that several formats share. Those with a dot are OpenRouter's."""
