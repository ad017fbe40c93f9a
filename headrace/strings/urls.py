"""URL schemes, and the redaction of secrets in URLs and job files."""

import re
from collections.abc import Mapping
from typing import Any

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@")
_SECRET_PARAMETER = r"([\w-]*[_-])?(token|key|apikey|sig|signature|secret|password|credentials?|auth|code)"
_SECRET_IN_URL = re.compile(
    rf"https?://[^\s/?]*@|://\S*[?&]({_SECRET_PARAMETER}|[\w-]*token)=", re.IGNORECASE
)
_REFERENCE_IN_URL = re.compile(
    r"(?<=://)([^\s/:@]*:|\$\{[\w:-]+}:)?\$\{[\w:-]+}@|(?P<kept>[?&])[\w-]+=\$\{[\w:-]+}"
)
_REFERENCE = re.compile(r"\$\{[\w:-]+}|(env|secret)://[\w-]+")
_SECRET_KEY = re.compile(r"(\w*_)?(password|secret|token|api_key)", re.IGNORECASE)


def scheme(path: str) -> str:
    """Return the lower-case scheme of a URL, or '' for a local path."""
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def redact(path: str) -> str:
    """Return a URL without its user, password and query, which can hold secrets. Keep a local path."""
    if not scheme(path):
        return path
    # A MongoDB URI has no @ in its path, so even a password with an unescaped / or ? can be removed.
    userinfo = r"(?<=://).*@" if scheme(path).startswith("mongodb") else r"(?<=://)[^/]*@"
    return re.sub(userinfo, "", strip_passwords(path), count=1).partition("?")[0]


def strip_passwords(text: str) -> str:
    """Remove `user:password@` from every URL in a text, such as a message that quotes the job file."""
    return _PASSWORD.sub("", text)


def has_secret(text: str) -> bool:
    """Return whether a text holds a URL with credentials, or with a query parameter such as `token`."""
    text = _REFERENCE_IN_URL.sub(lambda match: match["kept"] or "", text)
    return strip_passwords(text) != text or bool(_SECRET_IN_URL.search(text))


def holds_secret(value: Any) -> bool:
    """Return whether a job's values spell out a secret, as opposed to referring to one."""
    if isinstance(value, Mapping):
        secrets = (item for key, item in value.items() if _SECRET_KEY.fullmatch(str(key)))
        is_spelt = any(item and not _REFERENCE.fullmatch(str(item)) for item in secrets)
        return is_spelt or holds_secret(list(value.values()))
    return any(map(holds_secret, value)) if isinstance(value, list) else has_secret(str(value))


def redact_values(value: Any) -> Any:
    """Return a job or record as JSON values, with URLs redacted and keys such as `password` hidden."""
    if isinstance(value, Mapping):
        return {
            str(key): "(hidden)" if _SECRET_KEY.fullmatch(str(key)) else redact_values(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return list(map(redact_values, value))
    return value if isinstance(value, int | float | None) else redact(str(value))
