"""The content blocks of Anthropic's Messages API, beyond the text, thinking and images that others share."""

from headrace.plugins.chat.content import MessageBuilder, PartReader
from headrace.plugins.raw import RawObject


def _read_tool_use(block: RawObject, builder: MessageBuilder) -> None:
    builder.add_call(block)


def _read_tool_result(block: RawObject, builder: MessageBuilder) -> None:
    block.discard_empty("is_error")
    builder.start_result(block.pop_text("tool_use_id")).read_content(block, "content")


PARTS: dict[str, PartReader] = {"tool_use": _read_tool_use, "tool_result": _read_tool_result}
