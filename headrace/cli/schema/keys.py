"""The keys of a job file, by where they stand, with what the source of their models says of them."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from textwrap import dedent
from typing import Literal

from headrace.plugin.registry import load_installed
from headrace.settings.base import Settings
from headrace.settings.job import AugmentKeys, Execution, JobKeys, SourceKeys, Training

Where = Literal["job", "both", "source", "augment", "train"]
"""`both` is on a source, or at the top of the job for all sources."""


@dataclass(frozen=True)
class Keys:
    where: Where
    model: type[Settings]
    owner: tuple[str, str] | None = None
    """The type and name of the plugin that brings them."""


def all_keys() -> Iterator[Keys]:
    yield from (Keys("job", JobKeys), Keys("source", SourceKeys), Keys("augment", AugmentKeys))
    yield from (Keys("train", Training), Keys("train", Execution))
    places: dict[str, Where] = {
        "kind": "job",
        "source": "source",
        "augmenter": "augment",
        "objective": "train",
    }
    for group, where in places.items():
        for name, plugin in load_installed(group):
            yield Keys(where, plugin.Settings, (group, name))
            if group == "kind":
                yield Keys("both", plugin.Options, (group, name))


@cache
def meanings(model: type[object]) -> dict[str, str]:
    """The docstring after each field. Pydantic can read them too, but would on every start."""
    found: dict[str, str] = {}
    for each in reversed([each for each in model.__mro__ if issubclass(each, Settings)]):
        try:
            (node,) = ast.parse(dedent(inspect.getsource(each))).body
        except (OSError, TypeError):  # it was made at run time
            continue
        assert isinstance(node, ast.ClassDef)
        for field, after in pairwise(node.body):
            match field, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    return found
