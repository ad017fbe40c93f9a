"""The `conversations.json` of ChatGPT's data export. OpenAI publishes no schema for it."""

import re
from typing import Any

from headrace.plugin import Drop, Notes
from headrace.plugins.chat.content import join_texts
from headrace.plugins.chat.signals import read_cut_off
from headrace.plugins.chat.trees import follow_current_branch
from headrace.plugins.raw import RawObject
from headrace.strings.literals import decode_cell

# What the page shows as a link or a widget.
_CITATION = re.compile(" ?\ue200[^\ue201]*\ue201|[\ue203-\ue206]|\u3010[\\d:]+\u2020[^\u3011]*\u3011")
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue201]*\ue201')  # a name that it underlines
_ATTACHMENT = "attachment that the export only points to"
_TEXT_KEYS = ("text", "result", "user_profile", "user_instructions")
_UNSEEN_TYPES = ("reasoning_recap", "model_editable_context")


def to_messages(record: RawObject, notes: Notes) -> list[dict[str, Any]]:
    """Pop the tree, and return its current branch as chat messages.

    The export has a node for each of a reply's thoughts, texts and calls, which become one message again.
    """
    nodes = follow_current_branch(record, "mapping", record.pop("mapping"), notes)
    messages: list[dict[str, Any]] = []
    for node in nodes:
        message = _read_message(node.pop_object("message"), notes) if node.find(["message"]) else {}
        last = messages[-1] if messages else {}
        if (
            not any(map(message.get, ("content", "reasoning", "tool_calls")))
            and message.get("role") != "tool"
        ):
            continue
        if message["role"] == "tool" and not (last.get("tool_calls") or last.get("role") == "tool"):
            raise Drop("context that the export does not explain", "a tool's text answers no call")
        if last.get("role") != message["role"] or message["role"] == "user":
            messages.append(message)
            continue
        for key in ("content", "reasoning"):
            last[key] = join_texts(last[key], message[key])
        last["tool_calls"] += message["tool_calls"]
        last["weight"] = min(last["weight"], message["weight"])
        last["truncated"] |= message["truncated"]
    return messages


def _read_message(raw: RawObject, notes: Notes) -> dict[str, Any]:
    author, content, metadata = map(raw.pop_object, ("author", "content", "metadata"))
    raw.discard("id", "end_turn")
    if metadata.pop("attachments", None):
        raise Drop(_ATTACHMENT, "a message has a file")
    role = author.pop("role", None)
    author.discard("name")
    author.discard_empty("metadata")
    is_hidden = metadata.pop("is_visually_hidden_from_conversation", None)
    is_reasoning = raw.pop("channel", None) == "analysis"
    content_type = content.pop("content_type", "text")
    if content_type in _UNSEEN_TYPES:
        content.discard("content")  # such as "Thought for 5 seconds"
        return {}
    finish = metadata.pop_object("finish_details").pop("type", None)
    message: dict[str, Any] = {
        "role": "system" if content_type == "user_editable_context" else role,
        "content": _read_text(content, notes),
        "reasoning": "\n\n".join(filter(None, map(_read_thought, content.pop_objects("thoughts")))),
        "tool_calls": [],
        "weight": float(raw.pop("weight", 1) != 0),
        "truncated": bool(read_cut_off(raw)) or finish in ("max_tokens", "interrupted", "content_filter"),
    }
    recipient = raw.pop_text("recipient")
    if message["role"] == "assistant" and recipient not in ("", "all"):
        arguments = decode_cell(message["content"])
        arguments = arguments if isinstance(arguments, dict) else {"input": message["content"]}
        message |= {"content": "", "tool_calls": [{"name": recipient, "arguments": arguments}]}
    elif message["role"] == "assistant" and is_reasoning:
        message |= {"content": "", "reasoning": join_texts(message["reasoning"], message["content"])}
    elif message["role"] == "assistant" and is_hidden:
        notes["texts of a reply that ChatGPT hid, left out"] += bool(message["content"])
        message["content"] = ""
    return message


def _read_text(content: RawObject, notes: Notes) -> str:
    content.discard("language")
    parts = content.pop("parts", None) or []
    text = ""
    for part in [*(parts if isinstance(parts, list) else [parts]), *map(content.pop_text, _TEXT_KEYS)]:
        if isinstance(part, dict) and "text" in part:  # the transcript of speech
            part = content.open(part, "parts", "[]").pop_text("text")
        if not isinstance(part, str):
            raise Drop(_ATTACHMENT, "a message has an image, a file or audio")
        text = join_texts(text, part)
    text, count = _CITATION.subn("", _ENTITY.sub(r"\1", text))
    notes["ChatGPT's citation markers, removed"] += count
    return text


def _read_thought(thought: RawObject) -> str:
    # The heading that the page shows, and the same text again.
    thought.discard("summary", "chunks", "finished")
    return thought.pop_text("content")
