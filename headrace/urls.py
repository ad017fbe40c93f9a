"""Addresses in a job."""

import re

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@")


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
    return re.sub(user, "", path, count=1).partition("?")[0]


def without_passwords(text: str) -> str:
    """For a message that may quote a part of the job."""
    return _PASSWORD.sub("", text)
