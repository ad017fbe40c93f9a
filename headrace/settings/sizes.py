"""Sizes in bytes, as people write them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text.strip())
    power = "kmgt".index(found[2].lower()) + 1 if found and found[2] else 0
    size = round(float(found[1]) * (1024 if found[3] else 1000) ** power) if found else 0
    if not size:
        raise ValueError(f"expected a size such as 500MB or 2GiB, not '{text}'.")
    return size


Size = Annotated[
    PositiveInt,
    BeforeValidator(lambda v: parse_size(v) if isinstance(v, str) else v, json_schema_input_type=int | str),
]
"""A setting in bytes, or written as `500MB`."""
