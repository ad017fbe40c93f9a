"""Writes the numbers of a Word file's lists and headings into its text, as Word computes them.

`mammoth` gives only plain lists, which begin again at 1 after any paragraph between two steps.
"""

import re
from collections.abc import Iterator
from zipfile import ZipFile

from lxml import etree

from headrace.plugins.documents.html import Element

_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"


def add_numbers(archive: ZipFile, name: str) -> bytes:
    """Return the XML in the member `name`, with its number in front of each numbered paragraph."""
    parser = etree.XMLParser(resolve_entities=False)
    document, numbering, styles = (
        etree.fromstring(archive.read(each), parser) if each in archive.namelist() else etree.Element("none")
        for each in (name, "word/numbering.xml", "word/styles.xml")
    )
    for paragraph, number in list(_count(document, numbering, styles)):
        run = etree.Element(f"{_W}r")
        etree.SubElement(run, f"{_W}t").text = f"{number} "
        paragraph.insert(1, run)  # after its properties
    return etree.tostring(document)


def _count(document: Element, numbering: Element, styles: Element) -> Iterator[tuple[Element, str]]:
    lists = {each.get(f"{_W}numId", ""): each for each in numbering.iter(f"{_W}num")}
    schemes = {each.get(f"{_W}abstractNumId"): each for each in numbering.iter(f"{_W}abstractNum")}
    by_style = {each.get(f"{_W}styleId"): each for each in styles.iter(f"{_W}style")}
    counters: dict[Element, dict[int, int]] = {}
    for paragraph in document.iter(f"{_W}p"):
        owners = paragraph, by_style.get(_read(paragraph, "pPr/pStyle"))
        list_id, depth = (
            next(filter(None, (_read(owner, f"pPr/numPr/{key}") for owner in owners)), "0")
            for key in ("numId", "ilvl")
        )
        instance = lists.get(list_id)
        scheme = schemes.get(_read(instance, "abstractNumId"))
        if instance is None or scheme is None or not depth.isdecimal():
            continue
        level, at_depth = int(depth), f"[@{_W}ilvl='{depth}']"
        definition, override = scheme.find(f"{_W}lvl{at_depth}"), instance.find(f"{_W}lvlOverride{at_depth}")
        # Lists of one scheme count on from each other, unless they name their own start.
        counts = counters.setdefault(
            scheme if instance.find(f".//{_W}startOverride") is None else instance, {}
        )
        start = int(_read(override, "startOverride") or _read(definition, "start") or 1)
        counts[level] = counts.get(level, start - 1) + 1
        for deeper in [each for each in counts if each > level]:
            del counts[deeper]
        if (style := _read(definition, "numFmt")) not in (None, "bullet", "none"):
            yield paragraph, _format(_read(definition, "lvlText") or "", counts, level, style or "")


def _format(pattern: str, counts: dict[int, int], level: int, style: str) -> str:
    """Fill in a pattern such as `%1.%2`. Letters are kept, and any other numerals become digits."""

    def spell(match: re.Match[str]) -> str:
        count = counts.get(int(match[1]) - 1, 1)
        if int(match[1]) - 1 == level and style.endswith("Letter") and 0 < count <= 26:
            return chr(ord("a" if style == "lowerLetter" else "A") + count - 1)
        return str(count)

    return re.sub(r"%(\d)", spell, pattern)


def _read(element: Element | None, path: str) -> str | None:
    """Return the value of a property below an element, or None if either is missing."""
    found = None if element is None else element.find("/".join(_W + step for step in path.split("/")))
    return None if found is None else found.get(f"{_W}val")
