"""Finds API keys: by the prefixes that their issuers document, or as a random value that is called a key."""

import re
from collections.abc import Iterator

from headrace.plugins.filters.detectors import Span

_FORMS = {
    "OpenAI, Anthropic and others": r"sk-(?=[\w-]*[0-9A-Z])[\w-]{20,}",
    "Stripe": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9+/]{24,}",
    "AWS": r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    "Google": r"AIza[\w-]{35}|ya29\.[\w-]{20,}",
    "GitHub": r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{22,}",
    "GitLab": r"glpat-[\w-]{20,}",
    "Hugging Face": r"hf_[A-Za-z0-9]{30,}",
    "Groq, xAI, Replicate, npm": r"(?:gsk_|xai-|r8_|npm_)[A-Za-z0-9]{30,}",
    "PyPI": r"pypi-AgE[\w-]{30,}",
    "Slack": r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{16,}",
    "SendGrid": r"SG\.[\w-]{20,}\.[\w-]{20,}",
    "JSON Web Token": r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
    "PEM": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[^-]|-(?!----)){16,}+"
    r"(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?",
}
_KNOWN = re.compile(rf"(?<![\w-])(?:{'|'.join(_FORMS.values())})", re.ASCII)
_NAMED = re.compile(
    r"(?:(?:api|access|secret|private|auth)[ _-]?(?:key|token)|secret|\btoken|_token)"
    r"[\"']?(?: ?[:=]| is) ?[\"'`]?"
    r"([\w+/-]{16,}={0,2})|(?:\bbearer|authorization: basic) ([\w+/.~-]{16,}(?<!\.)={0,2})",
    re.IGNORECASE | re.ASCII,
)
_CHANGE_OF_CLASS = re.compile(r"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])")


def find_api_keys(text: str) -> Iterator[Span]:
    yield from (match.span() for match in _KNOWN.finditer(text))
    for match in _NAMED.finditer(text):
        group = match.lastindex or 0
        if len(_CHANGE_OF_CLASS.findall(match[group])) >= 2 or match[group][-6:].isdecimal():
            yield match.span(group)  # and not a variable's name, or YOUR_API_KEY_HERE
