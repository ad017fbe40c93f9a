"""Parts of HTTP that every client here needs: exact URLs, and `Retry-After`."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import quote, urlsplit

from yarl import URL

MAX_RETRY_AFTER = 300
"""The most seconds that a client waits because a server asks it to."""


def to_exact_url(url: str) -> URL:
    """Return a URL that is sent as it is written. Normalising an escape such as `%2F` breaks a signature."""
    parts = urlsplit(url)
    site = str(URL(parts._replace(path="", query="", fragment="").geturl()))
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    escaped = re.sub("%(?![0-9a-fA-F]{2})", "%25", quote(target, safe="%/?:@!$&'()*+,;=[]"))
    return URL(site + escaped, encoded=True)


def parse_retry_after(value: str) -> float | None:
    """Return the seconds that a `Retry-After` header asks for, as a number or a date, or None for neither."""
    if value.strip().replace(".", "", 1).isdecimal():
        return float(value)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return None


def is_transient_status(status: int) -> bool:
    """Return whether a request that got this status may succeed if it is sent again."""
    return status in (408, 429) or status >= 500
