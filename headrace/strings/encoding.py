"""Finds out how text is encoded, by asking `charset_normalizer` about a sample of it.

Unicode is asked about first and on its own. The library ranks readings by how much they look like prose, so
given the choice it takes valid UTF-8 such as `£5`, and UTF-8 with one corrupt byte, for Windows-1252.
"""

import codecs
import math
from itertools import islice

from charset_normalizer import CharsetMatches, from_bytes

HEAD_BYTES = 15

_UNICODE = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_SAMPLE_LINES = 9
_MAX_CHAOS = 0.5  # the library's default of 0.2 refuses short Western lines


def announced_encoding(data: bytes) -> str | None:
    """Return the encoding of data that starts with a byte order mark, or with ASCII text in UTF-16."""
    for size in range(HEAD_BYTES - 3, HEAD_BYTES + 1):  # one of four cuts falls between two characters
        for match in _readings(data[:size], _UNICODE):
            if match.bom or (match.encoding != "utf_8" and str(match)[:2].isascii()):
                return codecs.lookup(match.encoding).name
        if data[:size].isascii():
            break
    return None


def detect_encoding(data: bytes) -> str | None:
    """Return `ascii`, `utf_8` or `cp1252` by the first lines that are not ASCII, or None if none fits."""
    lines = list(islice((line for line in data.split(b"\n") if not line.isascii()), _SAMPLE_LINES))
    if not lines:
        return "ascii"
    if any(_readings(line, ["utf_8"]) for line in lines):  # the other lines may be corrupt
        return "utf_8"
    return "cp1252" if _readings(b"\n".join(lines), ["cp1252"], _MAX_CHAOS) else None


def decode_text(data: bytes) -> str:
    """Decode a small file, without its byte order mark and with LF for CRLF.

    Raises `UnicodeDecodeError` if its encoding is unknown or it holds a corrupt byte.
    """
    encoding = announced_encoding(data) or detect_encoding(data) or "utf_8"
    return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")


def _readings(sample: bytes, encodings: list[str], max_chaos: float = math.inf) -> CharsetMatches:
    return from_bytes(sample, cp_isolation=encodings, threshold=max_chaos, preemptive_behaviour=False)
