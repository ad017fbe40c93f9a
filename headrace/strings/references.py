"""`${env:NAME}` and `${secret:NAME}`: their syntax, and the concealing of their values in all output.

A value that a job has read is remembered for the life of the process. Whatever is logged, shown or written
for people then has the reference in its place, whichever library or plugin has repeated it.
"""

import html
import json
import logging
import re
import traceback
from collections.abc import Mapping
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote, urlsplit

T = TypeVar("T")

REFERENCE = re.compile(r"\$\{(?P<kind>env|secret):(?P<name>[\w-]+)\}")

MIN_CONCEALED_LENGTH = 6
"""A shorter value, such as `1` or `prod`, cannot be told from other text."""

_references: dict[str, str] = {}
"""The reference of each value, and of its other spellings."""


def remember(value: str, reference: str) -> None:
    """Have `conceal` replace this value from now on, also in the log records of all libraries."""
    if not _references:
        _conceal_log_records()
    spellings = {value, value.strip(), *_list_parts(value)}
    for escape in (html.escape, quote, _escape_as_jinja, lambda text: json.dumps(text)[1:-1]):
        spellings |= set(map(escape, (value, value.strip())))
    _references.update(dict.fromkeys(spellings | {repr(value)[1:-1]}, reference))


def conceal(text: str) -> str:
    """Return the text with each remembered value replaced by its reference."""
    found = [each for each in list(_references) if len(each) >= MIN_CONCEALED_LENGTH and each in text]
    if not found:
        return text
    # A reference is matched too, so that a value which occurs in one leaves it whole.
    pattern = "|".join([REFERENCE.pattern, *map(re.escape, sorted(found, key=len, reverse=True))])
    return re.sub(pattern, lambda match: _references.get(match[0], match[0]), text)


def conceal_values(value: T) -> T:
    """Apply `conceal` to each string in nested lists, tuples and mappings, but not to their keys."""
    if isinstance(value, Mapping):
        return cast(T, {key: conceal_values(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(T, type(value)(map(conceal_values, value)))
    return cast(T, conceal(value)) if isinstance(value, str) else value


def find_reference(text: str) -> re.Match[str] | None:
    """Return the match of the reference that the whole text is, or is the value of."""
    return REFERENCE.fullmatch(_references.get(text, text))


def _list_parts(value: str) -> list[str]:
    """Return the parts of a URL that are shown alone: its password, its query, and all that remains."""
    try:
        url = urlsplit(value)
    except ValueError:
        return []
    bare = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return [bare, url.query, url.password or "", unquote(url.password or "")] if url.netloc else []


def _escape_as_jinja(text: str) -> str:
    return html.escape(text, quote=False).replace("'", "&#39;").replace('"', "&#34;")


def _conceal_log_records() -> None:
    create_record = logging.getLogRecordFactory()

    def create_concealed(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except Exception:  # the handler reports a faulty call
            return record
        if record.exc_info and isinstance(record.exc_info[1], BaseException):
            trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
            if conceal(trace) != trace:
                message, record.exc_info = f"{message}\n{trace}", None
                record.msg, record.args = conceal(message), ()
        if conceal(message) != message:
            record.msg, record.args = conceal(message), ()
        return record

    logging.setLogRecordFactory(create_concealed)
