"""Finds out how text is encoded.

`chardet` reads valid UTF-8 as UTF-8. `charset_normalizer` takes some of it, such as `£5`, for Windows-1252.
"""

import re

import chardet

SAMPLE_BYTES = 1024

_READ = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
# Without these candidates, Russian, Japanese and Chinese would pass for cp1252.
_NOT_READ = ["cp1251", "cp932", "gb18030"]
# From the first byte that is not ASCII text to the end of its line. In UTF-16 and UTF-32, NUL follows an LF.
_FIRST_NON_ASCII = re.compile(rb"[\0\x80-\xff](?:[^\n]|\n\0){0,%d}\n?" % SAMPLE_BYTES)
_CONTEXT_BYTES = 64  # some ASCII helps to place a lone accent, but much of it hides another script


def detect_encoding(data: bytes) -> str:
    """Return a Unicode encoding or `cp1252`. Other data gets `utf-8`, and so fails when it is decoded.

    The first line that is not ASCII decides, so that a corrupt line after it has no say.
    """
    line = _FIRST_NON_ASCII.search(data)
    if line is None:
        return "utf-8"
    start = max(0, line.start() - _CONTEXT_BYTES)
    encoding = chardet.detect(
        data[start:], max_bytes=line.end() - start, include_encodings=_READ + _NOT_READ, compat_names=False
    )["encoding"]
    return encoding if encoding in _READ else "utf-8"


def decode_text(data: bytes) -> str:
    """Decode a small file, without its byte order mark and with LF for CRLF.

    Raises `UnicodeDecodeError` if it is in none of the encodings that are detected.
    """
    return data.decode(detect_encoding(data)).replace("\r\n", "\n")
