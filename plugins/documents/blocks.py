"""What every format of document is read into: a list of headings and paragraphs."""

import re
import unicodedata
from typing import Literal, NamedTuple

import msgspec

from headrace.plugin import Drop, Invalid

Unit = Literal["line", "page", "paragraph"]
"""What the positions in a document count."""

BLOCKS_KEY = "blocks"

# Colour codes, soft hyphens, zero-width spaces and the like show nothing, and would split a word's tokens.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1f\xad\u200b\u2060\ufeff\ufffe]")


class Block(NamedTuple):
    """A heading, or a paragraph, list item, table row or listing."""

    text: str
    level: int
    """A heading's depth, from 1 for the outermost. 0 for any other block."""
    position: int
    """The line, page or paragraph at which it starts, from 1."""


class Outline(msgspec.Struct, forbid_unknown_fields=True):
    """One document. As a raw record it is a plain mapping, so that it can be redacted and searched."""

    unit: Unit
    blocks: list[Block]

    def to_record(self) -> dict[str, object]:
        """Return the raw record, or raise `Drop` if the document has no text."""
        texts = ((clean(block.text), block) for block in self.blocks)
        blocks = [[text, block.level, block.position] for text, block in texts if text.strip()]
        if not blocks:
            raise Drop("empty text")
        return {"unit": self.unit, BLOCKS_KEY: blocks}

    def to_text(self) -> str:
        """Return the blocks with blank lines between them, and the headings marked as in Markdown."""
        return "\n\n".join(
            f"{'#' * block.level} {block.text}" if block.level else block.text for block in self.blocks
        )


def parse_outline(raw: object) -> Outline | None:
    """Return the document that a raw record of the `documents` source holds, or None for any other record."""
    if not (isinstance(raw, dict) and raw.keys() == {"unit", BLOCKS_KEY}):
        return None
    try:
        return msgspec.convert(raw, Outline)
    except msgspec.ValidationError as error:
        raise Invalid("malformed document", str(error)) from None


def clean(text: str) -> str:
    """Return a text without invisible characters, with accents composed, and with ligatures spelt out."""
    text = re.sub("[\ufb00-\ufb06]", lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
