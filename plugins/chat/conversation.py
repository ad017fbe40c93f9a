"""`Conversation`, the record of the chat kind. Every layout of a raw record is parsed into one.

The fields of the classes here are public and stable. Their methods are for built-in plugins, and may change.
The structs are stored as arrays, so the order of their fields is part of the stored format.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Literal

from msgspec import Struct, structs

Role = Literal["system", "user", "assistant", "tool"]

IMAGE = "\ufdd2"
"""The Unicode noncharacter that marks the position of each image in `Message.content`."""

_get_images = attrgetter("images")


class Image(Struct, array_like=True, gc=False):
    """One image of a message.

    The `images` stage fills in both fields before any augmenter runs. An augmenter may therefore move or
    remove an image, together with its marker in `Message.content`, but cannot add one by URL or path.
    """

    source: str
    """A URL, data URI or path. After the `images` stage, the digest of the image's file in the store."""
    text: str = ""
    """The placeholder tokens that the model's processor makes for the image. Empty before that stage."""


class Call(Struct, array_like=True, gc=False):
    """A tool call in an assistant's message."""

    name: str
    """The name of the function to call."""
    arguments: str
    """The arguments, as the compact text of a JSON object, with the keys in their original order."""
    id: str = ""
    """The id that the result repeats as `Message.call_id`. Parsing generates one if the record has none."""


class Message(Struct, array_like=True, gc=False):
    """One message of a conversation. Whatever it lacks is an empty string or tuple, never None."""

    role: Role
    """Who speaks. Parsing maps aliases, such as `human`, `gpt` and `developer`, to these four roles."""
    content: str = ""
    """The text, with one U+FDD2 (`IMAGE`) at the position of each of `images`."""
    reasoning: str = ""
    """The assistant's chain of thought, if the record has it in a field or content part of its own."""
    calls: tuple[Call, ...] = ()
    """The assistant's tool calls, in order."""
    call_id: str = ""
    """In a tool message, the id of the call that it answers."""
    name: str = ""
    """The speaker's name. In a tool message, it defaults to the name of the function that was called."""
    weight: float = 1.0
    """The factor on the loss of an assistant's message. With 0, it is only context. Other roles ignore it."""
    images: tuple[Image, ...] = ()
    """The images, in the order of their markers in `content`. An assistant's message has none."""

    @property
    def is_trained(self) -> bool:
        """Whether this is an assistant's message with a positive weight. `only_last` may still mask it."""
        return self.role == "assistant" and self.weight > 0


class Conversation(Struct, tag=True, array_like=True, gc=False):
    """A chat, before the chat template is applied. An assistant's message is called a reply.

    An augmenter with `record_type = Conversation` can rely on the following for a freshly parsed record:

    - The last message is a reply, and at least one reply is trained.
    - A trained reply has text, reasoning or calls, and some earlier message that is not a reply has text.
    - Only replies have reasoning or calls.
    - Every call has an id, and every tool message answers an earlier call. A call may have no result.

    The output of an augmenter is not validated again, so it should keep to the same rules. If it has no reply
    to train on, it counts as invalid. Messages after the last trained reply are ignored.

    Do not change a record in place, since each variant is made from the same object. Yield a copy:

        messages = [Message("system", "Be brief."), *record.messages]
        yield msgspec.structs.replace(record, messages=messages)

    Strings hold plain data. Text that spells a special token is encoded as ordinary text.
    """

    messages: list[Message]
    """The messages in order, including any system prompt."""
    tools: str = ""
    """The tool schemas, as the compact text of a JSON list in OpenAI's format. Empty if there are none."""
    only_last: bool = False
    """Whether to train only on the last reply that has a positive weight, with earlier ones as context."""

    def reply_indices(self) -> list[int]:
        """Return the indices of the messages to train on, in ascending order."""
        indices = [
            index
            for index, message in enumerate(self.messages)
            if message.role == "assistant" and message.weight > 0
        ]
        return indices[-1:] if self.only_last else indices

    def has_images(self) -> bool:
        return any(map(_get_images, self.messages))

    def dialogue_texts(self) -> Iterator[str]:
        """Yield the reasoning, text and calls of the user's and the assistant's messages."""
        for message in self.messages:
            if message.role in ("user", "assistant"):
                yield from (message.reasoning, message.content)
                yield from (f"{call.name} {call.arguments}" for call in message.calls)

    def strings(self) -> list[str]:
        """Return every string from the data that a chat template can print."""
        strings = [self.tools]
        for message in self.messages:
            strings += message.content, message.reasoning, message.call_id, message.name
            for call in message.calls:
                strings += call.name, call.arguments, call.id
        return strings

    def map_strings(self, function: Callable[[str], str]) -> "Conversation":
        """Return a copy in which `function` has been applied to each of `strings`."""
        messages = [
            structs.replace(
                message,
                content=function(message.content),
                reasoning=function(message.reasoning),
                calls=tuple(
                    Call(function(call.name), function(call.arguments), function(call.id))
                    for call in message.calls
                ),
                call_id=function(message.call_id),
                name=function(message.name),
            )
            for message in self.messages
        ]
        return Conversation(messages, function(self.tools), self.only_last)


class ConversationWithPrefixes(Conversation, tag="Prefixes"):
    """Stands for a conversation with `only_last`, and for each of its prefixes that ends on a trained reply.

    Storing them all would take space quadratic in the number of turns. Only `convert` ever sees one.
    """

    def iter_prefixes(self) -> Iterator[Conversation]:
        """Yield the conversations that it stands for, shortest first."""
        for index, message in enumerate(self.messages):
            if message.is_trained:
                yield Conversation(self.messages[: index + 1], self.tools, only_last=True)


class ConversationWithRationale(Conversation, tag="Rationale"):
    """A conversation whose only reasoning came from a key of the whole record that `fields` does not map.

    Such a column may be a mere remark, so a template that cannot show it is no reason to stop the job.
    """


AnyConversation = Conversation | ConversationWithPrefixes | ConversationWithRationale
"""The types under which a conversation is stored."""
