"""The parts of Gemini's API and of Vertex AI's tuning files. A part has one main key, and no `type`."""

from functools import partial

from headrace.plugins.chat.content import MessageBuilder, PartReader, to_json_text
from headrace.plugins.chat.placeholders import read_image_source
from headrace.plugins.raw import RawObject


def _read_function_call(part: RawObject, builder: MessageBuilder) -> None:
    part.discard("thought_signature")
    builder.add_call(part.pop_object("function_call"))


def _read_function_response(part: RawObject, builder: MessageBuilder) -> None:
    """Read a result. The API takes only objects, so any other is wrapped in one, which is undone here."""
    response = part.pop_object("function_response")
    result = builder.start_result(response.pop_text("id"), response.pop_text("name"))
    value = response.pop("response", "")
    if isinstance(value, dict) and len(value) == 1:
        ((key, inner),) = value.items()
        if key == "output" or (key in ("result", "content") and isinstance(inner, str)):
            value = inner
    result.add_text(value if isinstance(value, str) else to_json_text(value))


def _read_media(key: str, part: RawObject, builder: MessageBuilder) -> None:
    media = part.pop_object(key)
    if not str(media.get("mime_type", "image/")).startswith("image/"):
        raise builder.refuse(f"a file of type {media['mime_type']!r}")
    builder.add_image(read_image_source(media))


def _read_signature(part: RawObject, builder: MessageBuilder) -> None:
    part.discard("thought_signature", "thought")


PARTS: dict[str, PartReader] = {
    "function_call": _read_function_call,
    "function_response": _read_function_response,
    "inline_data": partial(_read_media, "inline_data"),
    "file_data": partial(_read_media, "file_data"),
    "thought_signature": _read_signature,
}
