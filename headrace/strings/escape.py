"""Escaping, so that any text from a user shows literally in a terminal, in Markdown and in YAML."""

import re

import yaml

_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_chars(text: str) -> str:
    """Replace control characters by their Python escapes, except for tabs and newlines."""
    return _CONTROL_CHARS.sub(lambda match: repr(match[0])[1:-1], text)


def code_block(text: str, language: str = "") -> str:
    """Return `text` as a Markdown code block, with a fence that is longer than any in the text."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text.rstrip()}\n{fence}\n"


def inline_code(text: str) -> str:
    """Return a name as Markdown inline code that is also safe in a table cell.

    Backticks, vertical bars and line breaks become spaces.
    """
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def escape_markdown(text: str) -> str:
    """Return a text as one line of Markdown that shows it literally, with no markup, HTML or link."""
    line = escape_control_chars(" ".join(text.split()))
    return re.sub(r"[\\`*_\[\]<>&#|~!$:@]|(?<=www)\.", r"\\\g<0>", line)


def one_line_yaml(value: object) -> str:
    """Return `value` as YAML in flow style, quoted where needed, to follow a key on the same line."""
    # Within a list, a scalar gets no end-of-document marker.
    text = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 20
    )
    return re.sub(r"^\[|\]\n$", "", text)
