"""Detection of text encodings, with `charset_normalizer`."""

import codecs
import re

HEAD_BYTES = 64 << 10
"""How much of the start of a file `detect_encoding` needs in order to recognise UTF-16 or UTF-32."""

_WIDE_SAMPLE_BYTES = 256


def detect_encoding(data: bytes) -> str | None:
    """Return the name of the codec for `data`: UTF-8, UTF-16, UTF-32 or `cp1252`. Return None if none fits.

    `charset_normalizer` ranks encodings by how much the result looks like prose. That ranking cannot be
    trusted with UTF-8, which it takes for Windows-1252 if it has a symbol such as `£5` or one corrupt byte.
    So the library is asked only about data that is not UTF-8.
    """
    if is_wide(data):
        end = _WIDE_SAMPLE_BYTES
        while not data[end - 2 : end].isascii():  # never cut a surrogate pair
            end += 4
        sample, candidates = data[:end], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    elif _is_utf8(data):
        return "utf_8"
    else:
        # The library examines only a few spans of its input, which would miss rare accents.
        sample, candidates = b"\n".join(line for line in data.split(b"\n") if not line.isascii()), ["cp1252"]

    from charset_normalizer import from_bytes  # the import takes about 20 ms

    match = from_bytes(sample, cp_isolation=candidates, preemptive_behaviour=False).best()
    if match is None:
        return None
    # The wrong byte order turns the Latin letters that `is_wide` saw into Chinese characters.
    is_swapped = not match.bom and not re.match("[\x01-\xff\ufeff]", str(match))
    return None if is_wide(data) and is_swapped else match.encoding


def is_wide(data: bytes) -> bool:
    """Return whether `data` starts like UTF-16 or UTF-32: with a byte order mark, or with NUL padding."""
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or data[:4].count(0) == 2


def decode_text(data: bytes) -> str:
    """Decode a small file, without its byte order mark and with LF for CRLF.

    Raise `UnicodeDecodeError` if its encoding cannot be detected or it holds a corrupt byte.
    """
    encoding = detect_encoding(data)
    if encoding is None:
        raise UnicodeDecodeError("utf-8", data, 0, len(data), "cannot detect the encoding; save it as UTF-8")
    return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")


def _is_utf8(data: bytes) -> bool:
    """Return whether `data` is UTF-8, perhaps with corrupt lines.

    Other encodings seldom give a valid multi-byte character by chance. So it is enough that one line with
    such a character is intact, or that there are as many such characters as corrupt lines.
    """
    try:
        data.decode()
    except UnicodeDecodeError:
        text = data.decode(errors="replace")
        is_corrupt = ["\ufffd" in line for line in text.split("\n") if not line.isascii()]
        return not all(is_corrupt) or len(re.findall("[^\x00-\x7f\ufffd]", text)) >= len(is_corrupt)
    return True
