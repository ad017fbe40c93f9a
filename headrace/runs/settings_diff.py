"""A job's settings as flat values, to keep with what it made and to say later what has changed."""

from collections.abc import Iterator, Mapping
from typing import Any

from headrace.plugin.registry import PluginRef
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace

_NOT_IN_THE_RESULT = ("schedule", "notify", "gate", "ray")
_RECIPE_NAMES = {
    "vocabulary": "the tokenizer",
    "templates": "the chat template",
    "fast": "the fast tokenizer",
}


def snapshot_settings(workspace: Workspace) -> dict[str, Any]:
    """The job's own keys, and under names that begin with `the`, digests of the files that they name."""
    job = workspace.job
    flat = dict(
        _flat({key: value for key, value in job.raw_values.items() if key not in _NOT_IN_THE_RESULT}, "")
    )
    for recipe in workspace.recipes.values():
        flat |= {name: digest_value(recipe[key]) for key, name in _RECIPE_NAMES.items() if key in recipe}
    plugins: list[PluginRef[Any]] = [
        *job.kinds.values(),
        job.objective,
        *(each.augmenter for each in job.augment),
    ]
    plugins += [each for source in job.inputs for each in (source.reader, source.converter) if each]
    return flat | {f"the code of {each.name}": digest_value(each.code) for each in plugins}


def diff_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    found = []
    for key in dict.fromkeys([*new, *old]):
        if old.get(key) == new.get(key):
            continue
        if not key.startswith("the "):
            found.append(f"{key}: {old.get(key, 'not set')} -> {new.get(key, 'not set')}")
        elif key in old and key in new:
            found.append(f"{key} has changed")
    return found


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, each in value.items():
            yield from _flat(each, f"{key}.{name}" if key else name)
    elif key in ("sources", "augment") and isinstance(value, list):
        shorthand = "path" if key == "sources" else "use"
        for number, each in enumerate(value):
            yield from _flat({shorthand: each} if isinstance(each, str) else each, f"{key}.{number}")
    else:
        yield key, value
