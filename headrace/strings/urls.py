"""Addresses in a job."""

import re
from collections.abc import Mapping
from typing import Any

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@")
_SECRET = r"([\w-]*[_-])?(token|key|apikey|sig|signature|secret|password|credentials?|auth|code)"
_SECRET_IN_URL = re.compile(rf"https?://[^\s/?]*@|://\S*[?&]({_SECRET}|[\w-]*token)=", re.IGNORECASE)
_SECRET_NAME = re.compile(r"(\w*_)?(password|secret|token|api_key)", re.IGNORECASE)


def scheme(path: str) -> str:
    """The scheme of a URL, or '' for a local path."""
    found = _SCHEME.match(path)
    return found[1].lower() if found else ""


def redact(path: str) -> str:
    """The address as logs and manifests show it: without the user, password and query, which hold secrets."""
    if not scheme(path):
        return path
    # A database's address has no @ in its path, so there even a password with a stray / or ? is removed.
    user = r"(?<=://).*@" if scheme(path).startswith("mongodb") else r"(?<=://)[^/]*@"
    return re.sub(user, "", strip_passwords(path), count=1).partition("?")[0]


def strip_passwords(text: str) -> str:
    """For a message that may quote a part of the job."""
    return _PASSWORD.sub("", text)


def has_secret(text: str) -> bool:
    return strip_passwords(text) != text or bool(_SECRET_IN_URL.search(text))


def redact_values(value: Any) -> Any:
    """A job or a record as plain values, with its addresses redacted and its secrets hidden."""
    if isinstance(value, Mapping):
        return {
            str(k): "(hidden)" if _SECRET_NAME.fullmatch(str(k)) else redact_values(v)
            for k, v in value.items()
        }
    if isinstance(value, list):
        return list(map(redact_values, value))
    return value if isinstance(value, int | float | None) else redact(str(value))
