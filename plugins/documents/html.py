"""Reads HTML. Markdown and Word files are rendered as HTML first, so all three follow the same rules."""

import re
from collections.abc import Callable

from lxml import etree

from headrace.plugin import Invalid, Notes
from headrace.plugins.documents.blocks import Block, Outline

Element = etree._Element

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "caption", "dd", "details", "div", "dl", "dt", "fieldset"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "li", "main", "ol", "p", "pre", "section"),
    *("summary", "table", "tr", "ul", *_HEADINGS),
}
_CELLS = {"td", "th"}
_NOT_TEXT = {"head", "script", "style", "template", "noscript", "svg", "iframe", "select"}
_FURNITURE = etree.XPath(
    "//nav | //*[@role='navigation' or @role='banner' or @role='contentinfo' or @role='search']"
    " | (//header[not(.//h1)] | //footer | //aside)"
    "[not(ancestor::main or ancestor::article or ancestor::section or ancestor::*[@role='main'])]"
)
_MAIN = etree.XPath("//main[not(@hidden)] | //*[@role='main']")
_PERMALINKS = {"¶", "#", "§", "🔗", "\uf0c1"}
_EARLY_END = re.compile(
    r"</(body|html)\s*>", re.IGNORECASE
)  # a browser shows what follows, and lxml does not
_HIDING_STYLE = re.compile(r"display\s*:\s*none")


def read(text: str, notes: Notes) -> Outline:
    """Return a page's main content, without its menus. Its `<title>` stands in for a missing `<h1>`."""
    root = parse(text)
    furniture, mains = set(_FURNITURE(root)), _MAIN(root)
    notes["web pages whose menus, headers or footers are left out"] += bool(furniture or mains)
    content = mains[0] if len(mains) == 1 else root
    hidden = filter(_is_hidden, content.iter())
    notes["hidden elements of web pages, left out"] += sum(
        bool("".join(e.itertext()).strip()) for e in hidden
    )
    blocks = read_blocks(content, lambda element: element.sourceline or 1, furniture)
    title = " ".join((root.findtext("head/title") or "").split())
    return Outline("line", add_title(blocks, title))


def parse(text: str) -> Element:
    """Return the tree of some HTML, or raise `Invalid` if a part of it would be lost."""
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    root = etree.fromstring(_EARLY_END.sub("", text).encode(), parser)
    if fatal := parser.error_log.filter_from_fatals():
        raise Invalid("broken document", f"line {fatal[0].line}: {fatal[0].message.strip()}")
    return etree.Element("html") if root is None else root


def add_title(blocks: list[Block], title: str) -> list[Block]:
    """Put the title from a file's metadata first, unless the document has a top heading, or no text."""
    is_needed = title and blocks and not any(block.level == 1 for block in blocks)
    return [Block(title, 1, 1), *blocks] if is_needed else blocks


def read_blocks(root: Element, locate: Callable[[Element], int], skipped: set[Element]) -> list[Block]:
    """Return the visible text below `root`. `locate` gives the position of a block's element."""
    writer = _BlockWriter(locate)
    walker = etree.iterwalk(root, events=("start", "end"))
    for event, element in walker:
        is_shown = element not in skipped and _is_visible(element)
        if event == "start" and is_shown:
            writer.open(element)
        elif event == "start":
            walker.skip_subtree()
        else:
            if is_shown:
                writer.close(element)
            if element is not root:
                writer.write(element.tail)
    writer.flush()
    return writer.blocks


def _is_visible(element: Element) -> bool:
    is_permalink = element.tag == "a" and (element.text or "").strip() in _PERMALINKS
    # A button in a heading is a question that unfolds. Any other says `Copy` or the like.
    is_control = element.tag == "button" and next(element.iterancestors(*_HEADINGS, "dt"), None) is None
    return not (element.tag in _NOT_TEXT or is_permalink or is_control or _is_hidden(element))


def _is_hidden(element: Element) -> bool:
    """Return whether an element is hidden for good, and not just until a tab or a section is opened."""
    is_folded = element.get("role") in ("tabpanel", "region") or element.get("hidden") == "until-found"
    return not is_folded and (
        "hidden" in element.attrib or bool(_HIDING_STYLE.search(element.get("style", "")))
    )


class _BlockWriter:
    """Collects text, and ends a block wherever a browser would start a new paragraph."""

    def __init__(self, locate: Callable[[Element], int]) -> None:
        self.blocks: list[Block] = []
        self._locate = locate
        self._texts: list[str] = []
        self._position = 1
        self._heading: Element | None = None
        self._listings = 0
        self._next_numbers: list[int | None] = []  # for each open list; None if it has bullets
        self._marker = ""

    def open(self, element: Element) -> None:
        tag = str(element.tag)
        if tag in _BLOCKS and self._heading is None:
            self.flush()
            self._position = self._locate(element)
            self._heading = element if tag in _HEADINGS else None
        self._listings += tag == "pre"
        if tag in ("ol", "ul"):
            start = element.get("start", "")
            self._next_numbers.append(None if tag == "ul" else int(start[:9]) if start.isdecimal() else 1)
        elif tag == "li" and self._next_numbers and (number := self._next_numbers[-1]) is not None:
            self._marker += f"{number}. "  # a step's number is part of what the reader sees
            self._next_numbers[-1] = number + 1
        self.write("\n" if tag == "br" else " " if tag in _CELLS or self._is_in_heading(element) else "")
        self.write(element.text)

    def close(self, element: Element) -> None:
        if element.tag in _BLOCKS and not self._is_in_heading(element):
            self.flush()
            self._heading = None
        self.write(" " * self._is_in_heading(element))
        self._listings -= element.tag == "pre"
        if element.tag in ("ol", "ul"):
            self._next_numbers.pop()
        elif element.tag == "li":
            self._marker = ""

    def write(self, text: str | None) -> None:
        if text:
            self._texts.append(text)

    def flush(self) -> None:
        text = "".join(self._texts)
        self._texts.clear()
        if text.strip():
            text = text.strip("\n").rstrip() if self._listings else " ".join(text.split())
            level = 0 if self._heading is None else _HEADINGS[str(self._heading.tag)]
            self.blocks.append(Block(self._marker + text, level, self._position))
            self._marker = ""

    def _is_in_heading(self, element: Element) -> bool:
        """Return whether a block lies within a heading, which it must not cut in two."""
        return element.tag in _BLOCKS and self._heading is not None and element is not self._heading
