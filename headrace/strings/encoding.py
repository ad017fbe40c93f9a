"""Tells how text is encoded: by its mark, or else as UTF-8, or else as Windows-1252 if it reads as that."""

import codecs
import re

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_HIGH = re.compile(rb"[\x80-\xff]+")
# Unassigned bytes, letters that Western languages hardly use, and signs in the middle of a word.
_FOREIGN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d\xde\xfe\xff]|[a-z][\xa2-\xa8\xac\xaf\xb3\xb8\xb9\xbc-\xbf][a-z]"
)


def evident_encoding(head: bytes) -> str | None:
    """That which a file's first four bytes show."""
    if len(head) >= 4 and head[:4].count(0) == 2 and head[:4:2].count(0) != 1 and head[:4] not in _MARKS:
        return "utf-16-le" if head[0] else "utf-16-be"
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def is_windows_1252(data: bytes) -> bool:
    """Western text has its accents and signs one or two at a time. Other scripts have long runs of them.

    Statistical detectors take short Western files for other code pages, or for none.
    """
    if data.isascii() or any(_is_utf8(line) for line in data.split(b"\n") if not line.isascii()):
        return False
    runs = _HIGH.findall(data)
    odd = sum(len(run) for run in runs if len(run) > 3 or _is_utf8(run)) + 20 * len(_FOREIGN.findall(data))
    return odd < 0.2 * sum(map(len, runs)) and not any(byte in data for byte in b"\x81\x8d\x8f\x90\x9d")


def decode_text(data: bytes) -> str:
    """A small file's text. May raise `UnicodeDecodeError`."""
    encoding = evident_encoding(data) or ("cp1252" if is_windows_1252(data) else "utf-8")
    return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
