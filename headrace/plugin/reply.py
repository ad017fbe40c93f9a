"""A model's reply, with the parts that a server would split it into."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

# The tags around a chain of thought. The last pair is that of gpt-oss.
REASONING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
)


class ToolCall(NamedTuple):
    """One call in a reply."""

    name: str
    """The name of the function."""
    arguments: dict[str, Any]
    """The arguments, decoded from JSON."""


class Reply(str):
    """What `Scorer.score` is given. As a string, it is the text that was generated, without its stop token.

    Its attributes hold the same reply as a server would return it. Build one to test a scorer:

        Reply("<think>Easy.</think> 4").content  # '4'
        Reply("", tool_calls=[ToolCall("search", {"query": "mills"})])
    """

    content: str
    """The text without reasoning, tool calls and outer space."""
    reasoning: str
    """The chain of thought, or the empty string."""
    tool_calls: tuple[ToolCall, ...]
    """The calls, in order."""
    error: str
    """Why the reply's tool calls cannot be parsed, or the empty string. It then has no `tool_calls`."""
    is_truncated: bool
    """Whether the reply was cut off at the limit of tokens."""

    def __new__(
        cls,
        text: str = "",
        *,
        content: str | None = None,
        reasoning: str = "",
        tool_calls: Sequence[ToolCall] = (),
        error: str = "",
        is_truncated: bool = False,
    ) -> Self:
        reply = super().__new__(cls, text)
        if content is None:
            inline_reasoning, content = split_reasoning(text)
            reasoning = reasoning or inline_reasoning
        reply.content, reply.reasoning = content.strip(), reasoning.strip()
        reply.tool_calls, reply.error, reply.is_truncated = tuple(tool_calls), error, is_truncated
        return reply


def split_reasoning(text: str, prompt_end: str = "") -> tuple[str, str]:
    """Return the reasoning that begins a reply, and the rest. The prompt may have opened the reasoning."""
    for opening, closing in REASONING_TAGS:
        is_opened = text.lstrip().startswith(opening) or prompt_end.rstrip().endswith(opening)
        if is_opened or (closing == "</think>" and closing in text and opening not in text):
            reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning, rest
    return "", text


def read_message(message: Mapping[str, Any], text: str | None = None, *, is_truncated: bool = False) -> Reply:
    """Return an assistant's message in OpenAI's format as a `Reply`. `text` is what it was parsed from."""
    content = message.get("content") or ""
    inline_reasoning, rest = split_reasoning(content)
    calls, error = [], ""
    try:
        calls = [_read_call(call["function"]) for call in message.get("tool_calls") or ()]
    except (ValueError, LookupError, TypeError, RecursionError) as cause:
        error = describe_malformed_call(cause)
    return Reply(
        content if text is None else text,
        content=rest,
        reasoning=message.get("reasoning_content") or message.get("reasoning") or inline_reasoning,
        tool_calls=calls,
        error=error,
        is_truncated=is_truncated,
    )


def describe_malformed_call(cause: Exception) -> str:
    """Return the value of `Reply.error` for what a parser has raised."""
    first_line = str(cause).partition("\n")[0]
    return f"a tool call is malformed: {first_line[:200]}"


def describe_reply(reply: Reply) -> dict[str, Any]:
    """Return a reply's parts as JSON values. Those that are empty are left out, except `content`."""
    parts = {
        "reasoning": reply.reasoning,
        "tool_calls": [call._asdict() for call in reply.tool_calls],
        "error": reply.error,
        "truncated": reply.is_truncated,
    }
    return {"content": reply.content} | {key: value for key, value in parts.items() if value}


def format_parts(parts: Mapping[str, Any]) -> str:
    """Return the content and the calls in a result of `describe_reply`, as lines for people to read."""
    calls = (
        f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"
        for call in parts.get("tool_calls", ())
    )
    return "\n".join(filter(None, [parts["content"], *calls]))


def _read_call(function: Mapping[str, Any]) -> ToolCall:
    name, arguments = function["name"], function["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("it needs a name, and an object as its arguments")
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # NaN, or half a character
    return ToolCall(name.strip(), arguments)
