"""Reads a job file: YAML, then `--set` overrides. Errors name the line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from headrace.errors import JobError
from headrace.job import Job
from headrace.jobkeys import build_job
from headrace.settings import Key, SettingError

_SHORTHANDS: dict[str | int, str] = {"sources": "path", "augment": "use"}


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    path = Path(path)
    try:
        text = path.read_bytes()
        values = yaml.safe_load(text)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise JobError(f"{path}:{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise JobError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(values, dict):
        raise JobError(f"{path}: a job file is a mapping with the keys kind, model and sources.")

    root = yaml.compose(text, yaml.SafeLoader)
    assert root is not None
    lines = _lines(path, root, ())
    overridden = [_override(values, override) for override in overrides]
    try:
        return build_job(values, path.absolute().parent.resolve() / path.name, tuple(overrides))
    except SettingError as error:
        if any(error.key[: len(key)] == key for key in overridden):
            raise JobError(f"--set {error}") from None
        known = [error.key[:size] for size in range(len(error.key) + 1) if error.key[:size] in lines]
        place = f"{path}:{lines[known[-1]]}" if known else path
        raise JobError(f"{place}: {error}") from None


def _lines(path: Path, node: yaml.Node, at: Key) -> dict[Key, int]:
    """Maps each key to its line, and refuses a repeated key, of which YAML would keep the last."""
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    lines: dict[Key, int] = {}
    for name, start, child in children:
        line = start.start_mark.line + 1
        if (*at, name) in lines:
            raise JobError(f"{path}:{line}: '{name}' is already set on line {lines[(*at, name)]}.")
        lines[(*at, name)] = line
        if child.start_mark.index > node.start_mark.index:  # an alias points backwards, perhaps at its parent
            lines |= _lines(path, child, (*at, name))
    return lines


def _override(values: dict[str, Any], override: str) -> Key:
    dotted, equals, text = override.partition("=")
    if not (dotted and equals):
        raise JobError(f"--set {override}: write it as key.path=value.")
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        raise JobError(f"--set {override}: the value is not valid YAML.") from None

    names = dotted.replace("[", ".").replace("]", "").split(".")
    key: list[str | int] = []
    holder: Any = values
    for name in names:
        if isinstance(holder, list) and name.isdecimal() and int(name) < len(holder):
            key.append(int(name))
        elif isinstance(holder, dict):
            key.append(name)
            if holder.get(name) is None:
                holder[name] = {}
        else:
            raise JobError(f"--set {override}: {'.'.join(map(str, key))} has no item '{name}'.")
        if len(key) < len(names):
            if len(key) == 2 and key[0] in _SHORTHANDS and isinstance(holder[key[-1]], str):
                holder[key[-1]] = {_SHORTHANDS[key[0]]: holder[key[-1]]}
            holder = holder[key[-1]]
    holder[key[-1]] = value
    return tuple(key)
