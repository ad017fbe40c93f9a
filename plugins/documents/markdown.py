"""Reads CommonMark, with GitHub's tables and YAML front matter, and plain text."""

import re
from contextlib import suppress

import yaml
from lxml import etree
from markdown_it import MarkdownIt
from markdown_it.token import Token

from headrace.plugin import Notes
from headrace.plugins.documents import html
from headrace.plugins.documents.blocks import Block, Outline

_PARSER = MarkdownIt("commonmark", {"maxNesting": 100}).enable("table")
_LINE_ATTRIBUTE = "data-source-line"
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_TAG = re.compile(r"<(/?)([\w-]+)")
_UNPAIRED_TAGS = {"br", "img", "wbr", "hr", "li", "p"}
# As CommonMark has it, each of these takes in the rest of the file unless it is closed.
_ENDLESS = re.compile(
    r"<(?:(script|style|textarea|pre)\b(?!.*</\1>)|!--(?!.*-->))", re.IGNORECASE | re.DOTALL
)


def read(text: str, notes: Notes) -> Outline:
    """Return a page as it is rendered. The front matter's `title` stands in for a missing top heading."""
    title, text = _take_front_matter(text)
    tokens = _parse(text)
    for token in tokens:
        if (
            token.map and token.type == "html_block"
        ):  # parsed alone, so that an open tag hides nothing after it
            body = html.parse(f"<body>{token.content}").find("body")
            inner = "" if body is None else etree.tostring(body, method="html", encoding="unicode")[6:-7]
            token.content = f'<hr {_LINE_ATTRIBUTE}="{token.map[0] + 1}">{inner}'
        elif token.map:
            token.attrSet(_LINE_ATTRIBUTE, token.map[0] + 1)
        _keep_placeholders(token.children or [])
    line = 1

    def locate(element: html.Element) -> int:
        nonlocal line
        marked = element[0] if element.tag == "pre" and len(element) else element  # a fence marks its `code`
        line = int(value) if (value := marked.get(_LINE_ATTRIBUTE, "")).isdecimal() else line
        return line

    root = html.parse(f"<body>{_PARSER.renderer.render(tokens, _PARSER.options, {})}")
    return Outline("line", html.add_title(html.read_blocks(root, locate, set()), title))


def read_plain(text: str, notes: Notes) -> Outline:
    """Return the paragraphs of a text file, which has no headings."""
    blocks, line = [], 1
    for paragraph in re.split(r"(?<=\n)[ \t]*\n", text):
        blocks.append(Block(paragraph.rstrip(), 0, line))
        line += paragraph.count("\n") + 1
    return Outline("line", blocks)


def _take_front_matter(text: str) -> tuple[str, str]:
    """Return the title, and the text with blank lines in place of its front matter. A rule is none."""
    if match := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError):
            if isinstance(keys := yaml.load(match[1], yaml.BaseLoader), dict):  # every scalar stays text
                title = keys.get("title")
                return title if isinstance(title, str) else "", "\n" * match[0].count("\n") + text[
                    match.end() :
                ]
    return "", text


def _parse(text: str) -> list[Token]:
    """Parse a page, with the start of any endless HTML block taken as text."""
    while True:
        tokens = _PARSER.parse(text)
        blocks = (token for token in tokens if token.type == "html_block")
        endless = next((token.map for token in blocks if _ENDLESS.match(token.content.lstrip())), None)
        if endless is None:
            return tokens
        lines = text.split("\n")
        lines[endless[0]] = lines[endless[0]].replace("<", "&lt;", 1)
        text = "\n".join(lines)


def _keep_placeholders(children: list[Token]) -> None:
    """Turn a tag that is never closed into text. It is a placeholder, as in `List<B>`, and no markup."""
    tags = [(child, _TAG.match(child.content)) for child in children if child.type == "html_inline"]
    paired = _UNPAIRED_TAGS | {tag[2].lower() for _, tag in tags if tag and tag[1]}
    for child, tag in tags:
        if tag and tag[2].lower() not in paired and not child.content.endswith("/>"):
            child.type = "text"
