"""Reads Word's .docx files with `mammoth`, which finds headings by their styles."""

import re
from io import BytesIO
from zipfile import ZipFile

import mammoth

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.documents import html
from headrace.plugins.documents.blocks import Outline
from headrace.plugins.documents.word_numbers import add_numbers

MAX_XML_BYTES = 256 << 20
"""The most that the text of one file may unpack to."""

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # the container of encrypted files, and of Word 97's
_TITLE_CLASS = "title"
_STYLE_MAP = "\n".join(
    [
        f"p[style-name='Title'] => h1.{_TITLE_CLASS}:fresh",
        "p[style-name^='toc'] => !",
    ]
)


def read(data: bytes, notes: Notes) -> Outline:
    """Return a document with its tracked changes accepted. Word stores no pages, so paragraphs count."""
    if data.startswith(_COMPOUND_FILE):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise Drop("encrypted document", "save a copy without the password")
        raise Invalid("broken document", "it has the format of Word 97, so save it as .docx")
    try:
        result = mammoth.convert_to_html(
            _repack(data),
            style_map=_STYLE_MAP,
            include_embedded_style_map=False,
            convert_image=mammoth.images.img_element(lambda _: {}),
        )
    except Exception as error:  # mammoth passes on whatever zipfile and the XML parser raise
        raise Invalid("broken document", f"it is not a whole Word file: {error}") from None
    root = html.parse(f"<body>{result.value}")
    for numbered in root.iter("ol"):
        numbered.tag = "ul"  # the numbers are in the text
    backlinks = {link for link in root.iter("a") if link.text == "↑"}
    blocks = html.read_blocks(root, lambda _: 0, backlinks)
    if not blocks and root.find(".//img") is not None:
        raise Drop("scanned document", "it has only images, so run text recognition on it first")
    if (title := root.find(f".//h1[@class='{_TITLE_CLASS}']")) is not None:  # it ranks above `Heading 1`
        text = " ".join("".join(title.itertext()).split())
        blocks = [b._replace(level=b.level + 1) if b.level and b.text != text else b for b in blocks]
    return Outline("paragraph", [block._replace(position=n) for n, block in enumerate(blocks, 1)])


def _repack(data: bytes) -> BytesIO:
    """Return a copy with its paragraphs' numbers as text, and without its images."""
    copy = BytesIO()
    with ZipFile(BytesIO(data)) as archive, ZipFile(copy, "w") as repacked:
        texts = {
            each.filename: each.file_size
            for each in archive.infolist()
            if each.filename.endswith((".xml", ".rels"))
        }
        if sum(texts.values()) > MAX_XML_BYTES:
            raise ValueError(f"its text unpacks to more than {MAX_XML_BYTES >> 20} MiB")
        for name in texts:
            is_main = re.fullmatch(r"word/document\d*\.xml", name)
            repacked.writestr(name, add_numbers(archive, name) if is_main else archive.read(name))
    return copy
