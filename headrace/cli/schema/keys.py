"""Lists the settings classes that define a job file's keys, and reads the docstring of each key."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from textwrap import dedent
from typing import Literal, NamedTuple

from headrace.plugin.registry import load_installed
from headrace.settings.base import Settings
from headrace.settings.job import (
    AugmentKeys,
    Cadence,
    Execution,
    ExportKeys,
    FilterKeys,
    JobKeys,
    ScorerKeys,
    SourceKeys,
    Training,
)

Section = Literal["job", "both", "source", "filter", "augment", "train", "scorer", "export"]
"""The part of a job file that a key belongs in. `both` means on a source, or at the top for all sources."""

_SECTION_BY_PLUGIN_GROUP: dict[str, Section] = {
    "kind": "job",
    "source": "source",
    "filter": "filter",
    "augmenter": "augment",
    "objective": "train",
    "scorer": "scorer",
    "exporter": "export",
}


class PluginName(NamedTuple):
    """A plugin's group, such as `kind`, and its name within that group."""

    group: str
    name: str


@dataclass(frozen=True)
class KeyGroup:
    """The keys that one settings class defines."""

    section: Section
    model: type[Settings]
    owner: PluginName | None = None
    """The plugin that adds these keys, or None for the engine's."""


def iter_key_groups() -> Iterator[KeyGroup]:
    """Yield the engine's keys, and then those of every installed plugin."""
    yield KeyGroup("job", JobKeys)
    yield KeyGroup("source", SourceKeys)
    yield KeyGroup("filter", FilterKeys)
    yield KeyGroup("augment", AugmentKeys)
    yield KeyGroup("train", Training)
    yield KeyGroup("train", Cadence)
    yield KeyGroup("train", Execution)
    yield KeyGroup("scorer", ScorerKeys)
    yield KeyGroup("export", ExportKeys)
    for group, section in _SECTION_BY_PLUGIN_GROUP.items():
        for name, plugin in load_installed(group):
            yield KeyGroup(section, plugin.Settings, PluginName(group, name))
            if group == "kind":
                yield KeyGroup("both", plugin.Options, PluginName(group, name))


@cache
def read_field_docstrings(model: type[object]) -> dict[str, str]:
    """Return the docstring after each field of a settings class and its bases, as one line.

    Pydantic can read them too, but would parse the source at every start of the program.
    """
    docstrings: dict[str, str] = {}
    for base in reversed(model.__mro__):
        if not issubclass(base, Settings):
            continue
        try:
            (node,) = ast.parse(dedent(inspect.getsource(base))).body
        except (OSError, TypeError):  # the class was made at run time, and has no source
            continue
        assert isinstance(node, ast.ClassDef)
        for statement, following in pairwise(node.body):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings
