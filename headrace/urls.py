"""Addresses in a job."""

import re

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")


def scheme(path: str) -> str:
    """The scheme of a URL, or '' for a local path."""
    found = _SCHEME.match(path)
    return found[1].lower() if found else ""


def redact(path: str) -> str:
    """The address as logs and manifests show it: without the user, password and query, which hold secrets."""
    if not scheme(path):
        return path
    return re.sub(r"(?<=://)[^/]*@", "", path, count=1).partition("?")[0]
