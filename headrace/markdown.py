"""Puts users' text into Markdown so that it shows as it is, whatever it holds."""

import re


def fenced(text: str, language: str = "") -> str:
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}{language}\n{text.rstrip()}\n{fence}\n"


def inline(text: str) -> str:
    """For a name, also in a table's cell."""
    return "`" + re.sub(r"[`|\s]", " ", text) + "`"
