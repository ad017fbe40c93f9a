"""Makes users' text show as it is, whatever it holds: in a terminal, in Markdown and in YAML."""

import re

import yaml

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_chars(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def code_block(text: str, language: str = "") -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text.rstrip()}\n{fence}\n"


def inline_code(text: str) -> str:
    """For a name, also in a table's cell."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"


def one_line_yaml(value: object) -> str:
    text = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 20
    )
    return re.sub(r"^\[|\]\n$", "", text)
