"""Reads CommonMark, with GitHub's tables and YAML front matter, and plain text."""

import re
from contextlib import suppress

import yaml
from markdown_it import MarkdownIt
from mdit_py_plugins.front_matter import front_matter_plugin

from headrace.plugin import Notes
from headrace.plugins.documents import html
from headrace.plugins.documents.blocks import Block, Outline

_PARSER = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
_PARSER.use(front_matter_plugin)
_LINE_ATTRIBUTE = "data-source-line"
# A tag of another name is a placeholder, as in `--name <script>`, far more often than it is markup.
_INLINE_TAG = re.compile(
    r"<!--|</?(a|abbr|b|big|br|cite|code|del|div|em|font|i|img|ins|kbd|li|mark|ol|p|q|s|samp|small|span"
    r"|strong|sub|sup|tt|u|ul|var|wbr)[\s/>]",
    re.IGNORECASE,
)


def read(text: str, notes: Notes) -> Outline:
    """Return a page as it is rendered. The front matter's `title` stands in for a missing top heading."""
    tokens = _PARSER.parse(text)
    for token in tokens:
        if token.map and token.type == "html_block":
            token.content = f'<hr {_LINE_ATTRIBUTE}="{token.map[0] + 1}">{token.content}'
        elif token.map:
            token.attrSet(_LINE_ATTRIBUTE, token.map[0] + 1)
        for child in token.children or ():
            if child.type == "html_inline" and not _INLINE_TAG.match(child.content):
                child.type = "text"
    line = 1

    def locate(element: html.Element) -> int:
        nonlocal line
        marked = element[0] if element.tag == "pre" and len(element) else element  # a fence marks its `code`
        line = int(value) if (value := marked.get(_LINE_ATTRIBUTE, "")).isdecimal() else line
        return line

    root = html.parse(f"<body>{_PARSER.renderer.render(tokens, _PARSER.options, {})}")
    has_front_matter = tokens and tokens[0].type == "front_matter"
    title = _read_title(tokens[0].content) if has_front_matter else ""
    return Outline("line", html.add_title(html.read_blocks(root, locate, set()), title))


def read_plain(text: str, notes: Notes) -> Outline:
    """Return the paragraphs of a text file, which has no headings."""
    blocks, line = [], 1
    for paragraph in re.split(r"(?<=\n)[ \t]*\n", text):
        blocks.append(Block(paragraph.rstrip(), 0, line))
        line += paragraph.count("\n") + 1
    return Outline("line", blocks)


def _read_title(front_matter: str) -> str:
    with suppress(yaml.YAMLError, LookupError, TypeError):
        title = yaml.load(front_matter, yaml.BaseLoader)["title"]  # every scalar stays text
        return title if isinstance(title, str) else ""
    return ""
