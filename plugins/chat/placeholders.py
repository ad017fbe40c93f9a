"""Image placeholders: pairs them with a record's images, and expands them in the rendered text.

An image is first an `<image>` or a content part in the raw record, then an `IMAGE` in `Message.content`, then
one image token in the template's output, and finally the run of tokens that the processor makes of that one.
"""

import base64
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from headrace.errors import JobError
from headrace.plugin import Invalid
from headrace.plugins.chat.conversation import IMAGE, Conversation, Image, Message
from headrace.plugins.chat.masks import MaskedText
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_value
from headrace.shards.parts import Part
from headrace.strings.literals import decode_cell

PLACEHOLDER = "<image>"
_SOURCE_KEYS = ("url", "image_url", "image", "source", "uri", "file_uri", "bytes", "path")
_BASE64_KEYS = ("data", "base64", "bytes", "content")

WITH_IMAGES = "conversations with images"
"""The note that parsing adds for a conversation that keeps its images. `has_images` reads it from parts."""


def has_images(part: Part) -> bool:
    """Return whether a parsed part needs the `images` stage. Its notes tell, so no record is read."""
    return WITH_IMAGES in part.notes


def read_image_source(image: RawObject) -> str:
    """Pop the URL, data URI or path of an image in any vendor's form. An object without one gives ""."""
    image.discard("type", "source_type", "media_type", "mime_type", "format", "modality")
    image.discard_empty(*_SOURCE_KEYS, *_BASE64_KEYS)
    key = image.find((*_SOURCE_KEYS, *_BASE64_KEYS))
    if key is None:
        return ""
    if isinstance(image[key], dict):
        return read_image_source(image.pop_object(key))
    value = image.pop(key)
    if key == "bytes":
        image.discard("path")  # `datasets` keeps the name of the file that the bytes came from
    is_base64 = key in _BASE64_KEYS and isinstance(value, str) and not value.startswith("data:")
    return f"data:;base64,{value}" if is_base64 else _to_source(value)


def _to_source(value: Any) -> str:
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str):
        raise Invalid("unsupported content", f"an image is {describe_value(value)}")
    return value


def attach_images(messages: list[Message], record: RawObject) -> None:
    """Pop a record's `images`, and assign them in order to its `<image>` placeholders and empty image parts.

    The messages are changed in place. If the record lists no images, `<image>` stays ordinary text.
    """
    record.discard_empty("images", "image")
    sources = []
    if key := record.find(("images", "image")):
        images = decode_cell(record.pop(key))
        suffix = "[]" if isinstance(images, list) else ""
        sources = [
            read_image_source(record.open(image, key, suffix))
            if isinstance(image, dict)
            else _to_source(image)
            for image in (images if suffix else [images])
        ]
    for message in messages:
        if message.images and message.content.count(IMAGE) != len(message.images):
            raise Invalid("reserved characters", f"the text holds the noncharacter {IMAGE!a}")
        if sources and message.role != "assistant" and PLACEHOLDER in message.content:
            if IMAGE in message.content:
                raise Invalid("unsupported content", f"a message has both image parts and {PLACEHOLDER}")
            message.images = tuple(Image("") for _ in range(message.content.count(PLACEHOLDER)))
            message.content = message.content.replace(PLACEHOLDER, IMAGE)
    unassigned = [image for message in messages for image in message.images if not image.source]
    if len(unassigned) != len(sources) or not all(sources):
        detail = f"it has {len(unassigned)} placeholders, and `images` names {sum(map(bool, sources))}"
        raise Invalid("images do not match placeholders", detail)
    for image, source in zip(unassigned, sources, strict=True):
        image.source = source


def remove_images(messages: Iterable[Message]) -> None:
    """Remove the images and their markers from the messages, in place."""
    for message in messages:
        if message.images:
            message.content = message.content.replace(IMAGE, "")
            message.images = ()


def expand_image_tokens(sequences: list[MaskedText], conversation: Conversation, token: str) -> None:
    """Replace each image token with its `Image.text`, shift the spans to match, and list each span's images.

    The sequences are changed in place. Raises `JobError` unless the template wrote one token for each image.
    """
    all_images = [image for message in conversation.messages for image in message.images]
    # Without a reply, the only span is the prompt, which follows all messages.
    replies = iter(conversation.reply_indices() or [len(conversation.messages)])
    for sequence in sequences:
        last_reply = [next(replies) for _ in sequence.spans][-1]
        images = all_images[: sum(len(message.images) for message in conversation.messages[:last_reply])]
        head, *tails = sequence.text.split(token)
        if len(tails) != len(images):
            raise JobError(
                f"the chat template shows {len(tails)} of {len(images)} images. "
                "Set `chat_template` to one that renders them all."
            )
        token_starts = list(accumulate((len(token) + len(tail) for tail in tails), initial=len(head)))[:-1]
        # Text that follows n images moves by shifts[n] characters.
        shifts = list(accumulate((len(image.text) - len(token) for image in images), initial=0))
        image_counts = [bisect_left(token_starts, end) for _, end, _ in sequence.spans]
        sequence.text = head + "".join(image.text + tail for image, tail in zip(images, tails, strict=True))
        sequence.spans = [
            (start + shifts[bisect_left(token_starts, start)], end + shifts[count], weight)
            for (start, end, weight), count in zip(sequence.spans, image_counts, strict=True)
        ]
        sequence.images = [[image.source for image in images[:count]] for count in image_counts]
