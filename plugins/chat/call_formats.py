"""The ways in which models write tool calls, as response templates for the parser of `transformers`.

No model is listed by name. `ReplyParser` takes the format that reads back what the chat template renders.
"""

from typing import Any, NamedTuple

_BAR, _SPACE = "\uff5c", "\u2581"  # DeepSeek's tokens are written with these


class CallFormat(NamedTuple):
    """One format of tool calls."""

    calls: dict[str, Any]
    """The field `tool_calls` of the response template."""
    ignored: str = "(?!)"
    """A pattern for the markup around calls and content, which belongs to neither."""
    has_untyped_values: bool = False
    """Whether arguments are bare text, which gets its type from the tool's schema, as on a server."""

    @property
    def template(self) -> dict[str, Any]:
        fields = {
            "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
            "tool_calls": {"repeats": True, **self.calls},
            "ignored": {"open_pattern": self.ignored, "close_pattern": "", "repeats": True},
        }
        return {"start_anchor_pattern": "^", "fields": fields}


def _field(opening: str, closing: str, name: str, arguments: str, **keys: Any) -> dict[str, Any]:
    transform = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": "json",
        "transform": transform,
        **keys,
    }


def _named(opening: str, closing: str, **keys: Any) -> dict[str, Any]:
    """Return the field for calls whose `opening` captures the name, and is followed by the arguments."""
    return _field(opening, closing, "{name}", "{content}", **keys)


def _listed(opening: str, closing: str, **keys: Any) -> dict[str, Any]:
    """Return the field for a list that holds all calls of a reply."""
    return _field(opening, closing, "{name}", "{arguments}", transform_each=True, repeats=False, **keys)


def _tagged(opening: str, closing: str, argument: str) -> CallFormat:
    field = _named(opening, closing, content="xml-inline", content_args={"tag_pattern": argument})
    return CallFormat(field, has_untyped_values=True)


def _deepseek(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', _SPACE)}{_BAR}>"


CALL_FORMATS = (
    # Qwen 2.5 and 3, Hermes, and the template that `init` writes
    CallFormat(_field("<tool_call>", "</tool_call>", "{content.name}", "{content.arguments}")),
    # Qwen 3 Coder and 3.5, Nemotron
    _tagged(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</function>\s*</tool_call>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # GLM
    _tagged(
        r"<tool_call>(?P<name>[^<>{\s]+)(?=[\s<])",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # Llama 3, which marks a call by nothing but its keys
    CallFormat(
        _field(
            r'(?=\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"parameters")',
            r'(?<=\})(?:\s*;\s*(?=\{\s*"name")|\s*\Z)',
            "{content.name}",
            "{content.parameters}",
        ),
        ignored=r"<\|python_tag\|>",
    ),
    # Mistral, and its older models
    CallFormat(
        _named(r"\[TOOL_CALLS\](?P<name>[^\[\s]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?", r"(?=\[TOOL_CALLS\])|\Z")
    ),
    CallFormat(_listed(r"\[TOOL_CALLS\]", r"\Z")),
    # gpt-oss, which names the recipient before or after the channel
    CallFormat(
        _named(
            r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[^\s<]+)"
            r"(?:(?!<\|message\|>).){0,80}<\|message\|>",
            r"<\|(?:call|end)\|>|\Z",
        ),
        ignored=r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>",
    ),
    # DeepSeek
    CallFormat(
        _named(
            rf"{_deepseek('tool call begin')}(?:function{_deepseek('tool sep')})?(?P<name>[^\s<]+)"
            rf"(?:\s*```json|{_deepseek('tool sep')})",
            rf"(?:```)?{_deepseek('tool call end')}",
        ),
        ignored=_deepseek("tool calls (?:begin|end)"),
    ),
    # Gemma 4
    CallFormat(
        _named(
            r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)",
            r"<tool_call\|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        )
    ),
    # LFM, which writes Python
    CallFormat(_listed(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", content="python-call-list")),
)
