"""The program behind `make docs`: writes docs/reference/settings.md and docs/job.schema.json."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from headrace.cli.schema.json_schema import build_job_schema
from headrace.cli.schema.keys import PluginName, Section, iter_key_groups, read_field_docstrings
from headrace.settings.base import Settings
from headrace.strings.escape import one_line_yaml

_MIB = 1 << 20
_GIB = 1 << 30
_SECTION_TITLES: dict[Section, str] = {
    "job": "At the top of a job",
    "both": "On a source, or at the top for all sources",
    "source": "On a source",
    "filter": "On a filter",
    "augment": "On an augmenter",
    "train": "Under `train`",
    "scorer": "On a scorer",
    "export": "On an export",
}
_INTRODUCTION = """# Settings

Every key of a job file. `make docs` writes this page from the settings models, so edit those. A size is
a number of bytes, or is written as `500MB` or `2GiB`.
"""


def render_pages() -> dict[str, str]:
    """Return the content of each generated file, by its path within docs/."""
    return {
        "reference/settings.md": _INTRODUCTION + "".join(map(_render_section, _SECTION_TITLES)),
        "job.schema.json": json.dumps(build_job_schema(), indent=1) + "\n",
    }


def _render_section(section: Section) -> str:
    """Return a section in Markdown. Keys that the same plugins define in the same way share one table."""
    owners_by_row: dict[str, list[PluginName | None]] = {}
    for keys in iter_key_groups():
        if keys.section == section:
            for row in _render_rows(keys.model, ""):
                owners_by_row.setdefault(row, []).append(keys.owner)
    rows_by_owners: dict[tuple[PluginName | None, ...], list[str]] = {}
    for row, row_owners in owners_by_row.items():
        rows_by_owners.setdefault(tuple(row_owners), []).append(row)

    text = f"\n## {_SECTION_TITLES[section]}\n"
    for owners, rows in rows_by_owners.items():
        if plugins := [owner for owner in owners if owner]:
            names = ", ".join(f"`{plugin.name}`" for plugin in plugins)
            text += f"\nFor the {plugins[0].group} {names}:\n"
        text += "\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)
    return text


def _render_rows(model: type[Settings], prefix: str) -> Iterator[str]:
    """Yield a table row for each key, nested ones included.

    If a field's docstring ends with " Default: ...", that text is shown in place of the field's default.
    """
    for name, field in model.model_fields.items():
        meaning, _, stated_default = read_field_docstrings(model).get(name, "").partition(" Default: ")
        default = stated_default.removesuffix(".") or _format_default(field)
        yield f"| `{prefix}{name}` | {default} | {meaning} |\n"
        for nested in (field.annotation, *get_args(field.annotation)):
            if isinstance(nested, type) and issubclass(nested, Settings):
                yield from _render_rows(nested, f"{prefix}{name}.")


def _format_default(field: FieldInfo) -> str:
    """Return the cell for a field's default. A whole number of MiB is taken for a size."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Settings):  # its keys have rows of their own
        return ""
    if value in (None, [], {}):
        return "none"
    if type(value) is int and value and value % _MIB == 0:
        return f"`{value // _GIB}GiB`" if value >= _GIB else f"`{value // _MIB}MiB`"
    return f"`{one_line_yaml(to_jsonable_python(value))}`"


if __name__ == "__main__":
    for file, content in render_pages().items():
        Path(sys.argv[1], file).write_text(content, "utf-8")
