"""Renders the HTML pages. A type checker does not see the attributes and keys that a template reads."""

import jinja2

from headrace.plugin.reply import format_parts
from headrace.strings.escape import escape_control_chars
from headrace.strings.references import conceal


def render(template: str, **values: object) -> bytes:
    """Fill in a template of this package. HTML and control characters are escaped, except in a `Markup`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("headrace.reports", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: escape_control_chars(value) if type(value) is str else value,
    )
    environment.filters |= {
        "thousands": "{:,}".format,
        "shorten": shorten,
        "score": _format_score,
        "parts": format_parts,
    }
    return conceal(environment.get_template(template).render(values)).encode()


def shorten(text: str, max_chars: int = 700) -> str:
    """Keep `max_chars` characters of a text, from its two ends, and say how many are left out in between."""
    text = conceal(text)  # a cut must not leave half of a secret
    if len(text) <= max_chars:
        return text
    return f"{text[: max_chars // 2]} [{len(text) - max_chars:,} more] {text[-max_chars // 2 :]}"


def _format_score(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
