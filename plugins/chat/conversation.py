"""The typed conversation that every layout becomes."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Literal

from msgspec import Struct, structs

Role = Literal["system", "user", "assistant", "tool"]

IMAGE = "\ufdd2"
"""A noncharacter that stands in a message's content for each of its images."""

WITH_IMAGES = "conversations with images"

_images = attrgetter("images")


class Image(Struct, array_like=True, gc=False):
    source: str
    """A URL, data URI or path. After the `images` stage, its file in the store."""
    text: str = ""
    """After that stage, the tokens that hold its place."""


class Call(Struct, array_like=True, gc=False):
    name: str
    arguments: str
    """A JSON object, as compact text, with the author's order of keys."""
    id: str = ""


class Message(Struct, array_like=True, gc=False):
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """For a tool's result, the call that it answers."""
    name: str = ""
    weight: float = 1.0
    images: tuple[Image, ...] = ()

    @property
    def trained(self) -> bool:
        return self.role == "assistant" and self.weight > 0


class Conversation(Struct, tag=True, array_like=True, gc=False):
    messages: list[Message]
    tools: str = ""
    """A JSON list of tools in OpenAI's form, as compact text, or nothing."""
    only_last: bool = False

    def replies(self) -> list[int]:
        """The places of the messages to train on."""
        places = [n for n, each in enumerate(self.messages) if each.role == "assistant" and each.weight > 0]
        return places[-1:] if self.only_last else places

    def has_images(self) -> bool:
        return any(map(_images, self.messages))

    def said(self) -> Iterator[str]:
        """The words of the user and the assistant."""
        for message in self.messages:
            if message.role in ("user", "assistant"):
                yield from (message.reasoning, message.content)
                yield from (f"{call.name} {call.arguments}" for call in message.calls)

    def strings(self) -> list[str]:
        found = [self.tools]
        for message in self.messages:
            found += message.content, message.reasoning, message.call_id, message.name
            for call in message.calls:
                found += call.name, call.arguments, call.id
        return found

    def map_strings(self, change: Callable[[str], str]) -> "Conversation":
        messages = [
            structs.replace(
                message,
                content=change(message.content),
                reasoning=change(message.reasoning),
                calls=tuple(Call(change(c.name), change(c.arguments), change(c.id)) for c in message.calls),
                call_id=change(message.call_id),
                name=change(message.name),
            )
            for message in self.messages
        ]
        return Conversation(messages, change(self.tools), self.only_last)
