"""Writes conversations in the format of OpenAI's chat completions, which scorers and servers are given."""

import base64
import json
from collections.abc import Iterable, Mapping
from io import BytesIO
from typing import Any

from headrace.plugins.chat.conversation import IMAGE, Message


def to_openai_message(message: Message) -> dict[str, Any]:
    """Return a message without its empty keys. Images stay as `IMAGE` markers in the content."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


def to_openai_prompt(messages: Iterable[Message], tools: str) -> dict[str, Any]:
    """Return the keys under which a scorer gets a prompt. `tools` is `Conversation.tools`."""
    return {"messages": list(map(to_openai_message, messages)), "tools": json.loads(tools or "[]")}


def inline_images(messages: Iterable[Mapping[str, Any]], images: Iterable[bytes]) -> list[dict[str, Any]]:
    """Return the messages with a content part in place of each marker. `images` has the files in order."""
    parts = map(_to_image_part, images)
    results = []
    for message in messages:
        first, *rest = message["content"].split(IMAGE)
        content = [{"type": "text", "text": first}]
        for text in rest:
            content += next(parts), {"type": "text", "text": text}
        results.append({**message, "content": [p for p in content if p.get("text") != ""] if rest else first})
    return results


def _to_image_part(data: bytes) -> dict[str, Any]:
    from PIL import Image  # keeps Pillow out of pool workers

    url = f"data:{Image.open(BytesIO(data)).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
