"""Replaces `${env:NAME}` and `${secret:NAME}` in a job's strings by their values."""

import re
from typing import Any

from headrace.errors import HeadraceError
from headrace.settings.base import Key, SettingError
from headrace.settings.secrets import read_secret
from headrace.strings.references import REFERENCE, remember

_CANDIDATE = re.compile(r"(?P<escape>\$)?(?P<reference>\$\{(?i:env|secret):[^}]*\}?)")
_ANY_CANDIDATE = re.compile(r"(?P<escape>\$)?(?P<reference>\$\{[^}]*\}?)")
"""In `export`, a shell's `${NAME}` is a mistake. Elsewhere it may be part of a prompt."""
_SHOWN_KEYS = ("name", "notify")


def interpolate(value: Any, unresolved: list[SettingError], at: Key = ()) -> Any:
    """Return a copy of a job's values with the references replaced. A value is never searched again.

    A reference that has no value here stays, and its error is added to `unresolved`: the machine that deploys
    a job, or rolls it back, need not have its secrets.
    """
    if isinstance(value, dict):
        return {key: interpolate(item, unresolved, (*at, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, unresolved, (*at, index)) for index, item in enumerate(value)]

    def replace(candidate: re.Match[str]) -> str:
        reference = candidate["reference"]
        if candidate["escape"]:
            return reference
        if not (match := REFERENCE.fullmatch(reference)):
            raise SettingError(
                at, "write a reference as ${env:NAME} or ${secret:NAME}, or $${ for that text."
            )
        if at and (at[0] in _SHOWN_KEYS or at[2:] == ("name",)):
            raise SettingError(at, f"this is stored and shown, so it cannot hold {reference}.")
        try:
            text = read_secret(f"{match['kind']}://{match['name']}", reference)
        except HeadraceError as error:
            unresolved.append(SettingError(at, str(error)))
            return reference
        remember(text, reference)
        return text

    pattern = _ANY_CANDIDATE if at[:1] == ("export",) else _CANDIDATE
    return pattern.sub(replace, value) if isinstance(value, str) else value


def reveal(value: Any) -> Any:
    """Undo `conceal_values` on what was read back from the store, as far as this machine has the values."""
    return interpolate(value, [], ("",))
