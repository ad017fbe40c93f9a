"""Amazon Bedrock's Converse API, and its fine-tuning files. A content block has one key, and no `type`."""

from headrace.plugins.chat.content import MessageBuilder, PartReader, to_json_text
from headrace.plugins.raw import RawObject


def _read_tool_use(block: RawObject, builder: MessageBuilder) -> None:
    builder.add_call(block.pop_object("tool_use"))


def _read_tool_result(block: RawObject, builder: MessageBuilder) -> None:
    result = block.pop_object("tool_result")
    if result.get("status") == "success":
        result.discard("status")
    content = result.pop("content", None)
    parts = content if isinstance(content, list) else [content or ""]
    builder.start_result(result.pop_text("tool_use_id")).read_parts(result, "content", parts)


def _read_json(block: RawObject, builder: MessageBuilder) -> None:
    builder.add_text(to_json_text(block.pop("json")))


def _read_reasoning(block: RawObject, builder: MessageBuilder) -> None:
    content = block.pop_object("reasoning_content")
    builder.skip_encrypted_reasoning(content, "redacted_content")
    reasoning = content.pop_object("reasoning_text")
    reasoning.discard("signature")
    builder.add_reasoning(reasoning.pop_text("text"))


def _read_guarded(block: RawObject, builder: MessageBuilder) -> None:
    """Read content that a guardrail is to assess. The model sees it like any other."""
    content = block.pop_object("guard_content")
    if "text" not in content:
        raise builder.refuse("guarded content that is no text")
    builder.add_text(content.pop_object("text").pop_text("text"))


def _read_cited(block: RawObject, builder: MessageBuilder) -> None:
    for fragment in block.pop_object("citations_content").pop_objects("content"):
        builder.add_text(fragment.pop_text("text"), is_fragment=True)


def _read_cache_point(block: RawObject, builder: MessageBuilder) -> None:
    block.pop_object("cache_point").discard("type")


PARTS: dict[str, PartReader] = {
    "tool_use": _read_tool_use,
    "tool_result": _read_tool_result,
    "json": _read_json,
    "reasoning_content": _read_reasoning,
    "guard_content": _read_guarded,
    "citations_content": _read_cited,
    "cache_point": _read_cache_point,
}
