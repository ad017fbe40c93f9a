"""Parses sizes such as `500MB`. `pydantic.ByteSize` would read `1,5GB` as one byte, and refuse `2Gi`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Return a positive size in bytes, or raise `ValueError`. `kB` is 1,000 bytes, and `KiB` is 1,024."""
    match = _SIZE.fullmatch(text.strip())
    power = "kmgt".index(match[2].lower()) + 1 if match and match[2] else 0
    size = round(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if not size:
        raise ValueError(f"expected a size such as 500MB or 2GiB, not '{text}'.")
    return size


Size = Annotated[
    PositiveInt,
    BeforeValidator(lambda v: parse_size(v) if isinstance(v, str) else v, json_schema_input_type=int | str),
]
"""The type of a setting that is a number of bytes, or a size such as `500MB`."""
