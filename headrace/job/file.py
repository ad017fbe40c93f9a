"""Reads a job file and applies the `--set` overrides. An error names the line of the key at fault."""

from collections.abc import Callable, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import yaml

from headrace.errors import JobError
from headrace.job.build import build_job
from headrace.job.job import Job
from headrace.settings.base import Key, SettingError
from headrace.strings.encoding import decode_text

_SHORTHANDS: dict[str | int, str] = {
    "sources": "path",
    "augment": "use",
    "scorers": "use",
    "filters": "use",
    "export": "use",
}
_PLUGIN_SPECS = ("converter", "scorer")
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 50
_YAML_ERRORS = (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError)  # as from `!!int x`


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Read and validate a job file, or raise `JobError`. Each override has the form `key.path=value`."""
    path = Path(path)
    values, locate = read_yaml(path, "job file", "kind, model and sources")
    overridden = [_apply_override(values, override) for override in overrides]
    _replace_run_length(values, overridden)
    try:
        return build_job(values, path.absolute().parent.resolve() / path.name, tuple(overrides))
    except SettingError as error:
        if any(error.key[: len(key)] == key for key in overridden):
            raise JobError(f"--set {error}") from None
        raise JobError(f"{locate(error.key)}: {error}") from None


def read_yaml(path: Path, noun: str, keys: str) -> tuple[dict[str, Any], Callable[[Key], str]]:
    """Return a file's mapping, and a function that gives a key's `FILE:LINE`. The others word its errors."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise JobError(f"{path} is too large for a {noun}. Name the data under `sources` in a job file.")
        text = decode_text(data)
        root = yaml.compose(text, yaml.SafeLoader)
        _check_size(path, root)
        values = yaml.safe_load(text)
    except OSError as error:
        raise JobError(f"Cannot read the {noun} {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        is_reference = "${" in "".join(text.splitlines()[line - 1 : line])
        hint = " Inside {} or [], put a value with ${...} in quotes." * is_reference
        raise JobError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from None
    except RecursionError:
        raise JobError(f"{path} is nested too deeply for a {noun}.") from None
    except _YAML_ERRORS as error:
        raise JobError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(values, dict):
        raise JobError(f"{path}: a {noun} is a mapping with the keys {keys}.")

    assert root is not None
    lines = _map_key_lines(path, root, ())

    def locate(key: Key) -> str:
        located_keys = [key[:size] for size in range(len(key) + 1) if key[:size] in lines]
        return f"{path}:{lines[located_keys[-1]]}" if located_keys else str(path)

    return values, locate


def _replace_run_length(values: dict[str, Any], overridden: list[Key]) -> None:
    """Let `steps` or `epochs` on the command line replace the other one in the file."""
    train = values.get("train")
    for given, other in permutations(("steps", "epochs")):
        is_replaced = ("train", given) in overridden and ("train", other) not in overridden
        if is_replaced and isinstance(train, dict) and train.get(given) is not None:
            train.pop(other, None)


def _check_size(path: Path, root: yaml.Node | None) -> None:
    """Refuse a document that is too deep or too large once its aliases are expanded, as in a YAML bomb."""
    level, count = [root], 0
    for _ in range(_MAX_DEPTH):
        lists = [node.value for node in level if isinstance(node, yaml.CollectionNode)]
        if (count := count + sum(map(len, lists))) > _MAX_BYTES // 4:
            break
        level = [
            child for items in lists for item in items for child in (item if type(item) is tuple else [item])
        ]
        if not level:
            return
    raise JobError(f"{path} is nested too deeply for a job file, or its aliases stand for too many values.")


def _map_key_lines(path: Path, node: yaml.Node, at: Key) -> dict[Key, int]:
    """Map each key to its line, and refuse a repeated key, of which YAML would silently keep the last."""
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
            lines |= _map_key_lines(path, child, (*at, name))
    return lines


def _apply_override(values: dict[str, Any], override: str) -> Key:
    """Set one `key.path=value` in `values`, creating mappings on the way, and return the key."""
    dotted, equals, text = override.partition("=")
    if not (dotted and equals):
        raise JobError(f"--set {override}: write it as key.path=value.")
    try:
        value = yaml.safe_load(text)
    except (*_YAML_ERRORS, RecursionError):
        raise JobError(f"--set {override}: the value is not valid YAML.") from None

    names = dotted.replace("[", ".").replace("]", "").split(".")
    key: list[str | int] = []
    container: Any = values
    for name in names:
        if isinstance(container, list) and name.isdecimal() and int(name) < len(container):
            key.append(int(name))
        elif isinstance(container, dict):
            key.append(name)
            if container.get(name) is None:
                container[name] = {}
        else:
            raise JobError(f"--set {override}: {'.'.join(map(str, key))} has no item '{name}'.")
        if len(key) < len(names):
            if len(key) == 2 and key[0] in _SHORTHANDS and isinstance(container[key[-1]], str):
                container[key[-1]] = {_SHORTHANDS[key[0]]: container[key[-1]]}
            elif key == ["notify"] and isinstance(container[name], str):
                container[name] = {"block": container[name]}
            elif name in _PLUGIN_SPECS and isinstance(container[name], str):
                container[name] = {"use": container[name]}
            container = container[key[-1]]
    container[key[-1]] = value
    return tuple(key)
