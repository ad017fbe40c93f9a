"""Writes docs/reference/settings.md and docs/job.schema.json from the settings models: `make docs`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from headrace.cli.schema.json_schema import job_schema
from headrace.cli.schema.keys import all_keys, meanings
from headrace.settings.base import Settings
from headrace.strings.escape import one_line_yaml

_PLACES = {
    "job": "At the top of a job",
    "both": "On a source, or at the top for all sources",
    "source": "On a source",
    "augment": "On an augmenter",
    "train": "Under `train`",
}
_OPENING = """# Settings

Every key of a job file. `make docs` writes this page from the settings models, so edit those. A size is
a number of bytes, or is written as `500MB` or `2GiB`.
"""


def pages() -> dict[str, str]:
    return {
        "reference/settings.md": _settings(),
        "job.schema.json": json.dumps(job_schema(), indent=1) + "\n",
    }


def _settings() -> str:
    text = _OPENING
    for where, title in _PLACES.items():
        owners: dict[str, list[tuple[str, str] | None]] = {}
        for keys in (each for each in all_keys() if each.where == where):
            for row in _rows(keys.model, ""):
                owners.setdefault(row, []).append(keys.owner)
        text += f"\n## {title}\n"
        for shared in dict.fromkeys(map(tuple, owners.values())):
            plugins = [owner for owner in shared if owner]
            if plugins:
                text += f"\nFor the {plugins[0][0]} {', '.join(f'`{name}`' for _, name in plugins)}:\n"
            text += "\n| Key | Default | Meaning |\n|---|---|---|\n"
            text += "".join(row for row, each in owners.items() if tuple(each) == shared)
    return text


def _rows(model: type[Settings], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        meaning, _, stated = meanings(model).get(name, "").partition(" Default: ")
        yield f"| `{prefix}{name}` | {stated.removesuffix('.') or _default(field)} | {meaning} |\n"
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, Settings):
                yield from _rows(inner, f"{prefix}{name}.")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, [], {}) or isinstance(value, Settings):
        return "" if isinstance(value, Settings) else "none"
    if type(value) is int and value and not value % (1 << 20):
        return f"`{value >> 30}GiB`" if value >> 30 else f"`{value >> 20}MiB`"
    return f"`{one_line_yaml(to_jsonable_python(value))}`"


if __name__ == "__main__":
    for file, content in pages().items():
        Path(sys.argv[1], file).write_text(content, "utf-8")
