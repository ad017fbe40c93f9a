"""Puts images at their places: in messages when a record is read, and in its text once that is rendered."""

import base64
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from headrace.errors import JobError
from headrace.plugin import Invalid
from headrace.plugins.chat.conversation import IMAGE, Conversation, Image, Message
from headrace.plugins.chat.masks import Masked
from headrace.plugins.fields import describe

PLACEHOLDER = "<image>"


def source_of(value: Any) -> str:
    """A URL, data URI or path, from any of the forms in which records name an image."""
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, ("url", "image_url", "image", "bytes", "path"))), "")
        return source_of(value)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str):
        raise Invalid("unsupported content", f"an image is {describe(value)}")
    return value


def attach(messages: list[Message], listed: Any) -> None:
    """Gives a record's `images`, in order, to its placeholders and to the image parts that name none."""
    sources = (
        [source_of(each) for each in (listed if isinstance(listed, list) else [listed])] if listed else []
    )
    for message in messages:
        if message.images and message.content.count(IMAGE) != len(message.images):
            raise Invalid("reserved characters", f"the text holds the noncharacter {IMAGE!a}")
        if sources and message.role != "assistant" and PLACEHOLDER in message.content:
            if IMAGE in message.content:
                raise Invalid("unsupported content", f"a message has both image parts and {PLACEHOLDER}")
            message.images = tuple(Image("") for _ in range(message.content.count(PLACEHOLDER)))
            message.content = message.content.replace(PLACEHOLDER, IMAGE)
    waiting = [image for message in messages for image in message.images if not image.source]
    if len(waiting) != len(sources) or not all(sources):
        detail = f"it has {len(waiting)} placeholders, and `images` names {sum(map(bool, sources))}"
        raise Invalid("images do not match placeholders", detail)
    for image, source in zip(waiting, sources, strict=True):
        image.source = source


def remove(messages: Iterable[Message]) -> None:
    for message in messages:
        if message.images:
            message.content, message.images = message.content.replace(IMAGE, ""), ()


def expand(sequences: list[Masked], conversation: Conversation, token: str) -> None:
    """Replaces each image's token with the text that the processor makes of it."""
    images = [image for message in conversation.messages for image in message.images]
    replies = iter(conversation.replies() or [len(conversation.messages)])
    for sequence in sequences:
        last = [next(replies) for _ in sequence.spans][-1]
        shown = images[: sum(len(message.images) for message in conversation.messages[:last])]
        first, *rests = sequence.text.split(token)
        if len(rests) != len(shown):
            raise JobError(
                f"the chat template shows {len(rests)} of {len(shown)} images. "
                "Set `chat_template` to one that renders them all."
            )
        places = list(accumulate((len(token) + len(rest) for rest in rests), initial=len(first)))[:-1]
        growth = list(accumulate((len(image.text) - len(token) for image in shown), initial=0))
        before = [bisect_left(places, end) for _, end, _ in sequence.spans]
        sequence.text = first + "".join(i.text + rest for i, rest in zip(shown, rests, strict=True))
        sequence.spans = [
            (start + growth[bisect_left(places, start)], end + growth[count], weight)
            for (start, end, weight), count in zip(sequence.spans, before, strict=True)
        ]
        sequence.images = [[image.source for image in shown[:count]] for count in before]
