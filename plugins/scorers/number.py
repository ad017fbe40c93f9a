"""The `number` scorer."""

import re
import threading
from functools import lru_cache
from typing import Any

from headrace.plugin import Reply
from headrace.plugins.scorers.reference import ReferenceScorer

_TIMEOUT_SECONDS = 5
_NOT_BARE_LATEX = re.compile(r"\$|\\[(\[]|\n|(?<![\\{A-Za-z])[A-Za-z]{3}|\b(?:is|so)\b", re.IGNORECASE)
"""A delimiter, or a word that is no command."""


class Number(ReferenceScorer):
    """1 if the final number or expression equals the reference's, according to `math-verify`."""

    def applies_to(self, record: dict[str, Any]) -> bool:
        return bool(_extract(self.read_reference(record).content))

    def score(self, record: dict[str, Any], reply: Reply) -> float:
        from math_verify import verify  # slow to import

        expected = _extract(self.read_reference(record).content)
        return bool(verify(expected, _extract(reply.content), timeout_seconds=_find_timeout()))


@lru_cache(maxsize=4096)
def _extract(text: str) -> list[Any]:
    """Return the final answer in a text, or nothing. LaTeX that is the whole text needs no delimiters."""
    from math_verify import parse

    text = text.rpartition("####")[2].strip()  # how GSM8K marks the answer
    if ("^" in text or "\\" in text) and not _NOT_BARE_LATEX.search(text):
        text = f"${text}$"
    return list(parse(text, fallback_mode="no_fallback", parsing_timeout=_find_timeout()))


def _find_timeout() -> int | None:
    """Return the limit for one expression. It works by a signal, which only the main thread can take."""
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
