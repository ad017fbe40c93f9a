"""Snapshots of a job's settings, which are saved with its results so that `status` can say what changed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.plugin.registry import PluginRef
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace

_IGNORED_KEYS = ("schedule", "notify", "gate", "ray", "export", "time_limit")
"""Job keys that change neither the data nor the trained model."""
_IGNORED_SOURCE_KEY = re.compile(r"sources\.\d+\.(expect|ignore)\b")

_RECIPE_LABELS = {
    "vocabulary": "the tokenizer",
    "templates": "the chat template",
    "fast": "the fast tokenizer",
}


def snapshot_settings(workspace: Workspace) -> dict[str, Any]:
    """Return the job's settings as a flat dictionary with dotted keys, such as `train.lr`.

    What a job only refers to, such as its tokenizer or a plugin's code, is included as a digest. The keys of
    those begin with "the ".
    """
    job = workspace.job
    values = {key: value for key, value in job.raw_values.items() if key not in _IGNORED_KEYS}
    snapshot = {key: value for key, value in _flatten(values, "") if not _IGNORED_SOURCE_KEY.match(key)}
    for recipe in workspace.recipes.values():
        snapshot |= {
            label: digest_value(recipe[key]) for key, label in _RECIPE_LABELS.items() if key in recipe
        }
    plugins: list[PluginRef[Any]] = [
        *job.kinds.values(),
        job.objective,
        *job.filters,
        *(augmentation.augmenter for augmentation in job.augment),
    ]
    plugins += [plugin for source in job.inputs for plugin in (source.reader, source.converter) if plugin]
    return snapshot | {f"the code of {plugin.name}": digest_value(plugin.code) for plugin in plugins}


def diff_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return a line for each difference between two snapshots. A digest counts only if both have it."""
    changes = []
    for key in dict.fromkeys([*new, *old]):
        if old.get(key) == new.get(key):
            continue
        if not key.startswith("the "):
            changes.append(f"{key}: {old.get(key, 'not set')} -> {new.get(key, 'not set')}")
        elif key in old and key in new:
            changes.append(f"{key} has changed")
    return changes


def find_differences(snapshots: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return, for each named snapshot, its values of the keys in which any two differ.

    An empty snapshot, as of a run of release 0.1.0, is left out. So is a digest where it is missing.
    """
    known = [snapshot for snapshot in snapshots.values() if snapshot]

    def differs(key: str) -> bool:
        values = [each.get(key) for each in known if key in each or not key.startswith("the ")]
        return any(value != values[0] for value in values)

    keys = list(filter(differs, dict.fromkeys(key for snapshot in known for key in snapshot)))
    return {name: {key: each.get(key) for key in keys if each} for name, each in snapshots.items()}


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf. The string shorthand of a source or augmenter is expanded."""
    if isinstance(value, dict) and value:
        for name, child in value.items():
            yield from _flatten(child, f"{key}.{name}" if key else name)
    elif key in ("sources", "augment") and isinstance(value, list):
        shorthand_key = "path" if key == "sources" else "use"
        for number, entry in enumerate(value):
            yield from _flatten(
                {shorthand_key: entry} if isinstance(entry, str) else entry, f"{key}.{number}"
            )
    else:
        yield key, value
