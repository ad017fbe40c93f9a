"""Finds plugins: by entry point, or as `module:Class` from a file beside the job."""

import importlib
import inspect
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

from pydantic_core import to_jsonable_python

from headrace.errors import JobError
from headrace.plugin.base import Plugin
from headrace.plugin.exporter import Exporter
from headrace.plugin.kind import Kind
from headrace.plugin.objective import Objective
from headrace.plugin.scorer import Scorer
from headrace.plugin.source import Source
from headrace.plugin.transform import Augmenter, Converter, Filter
from headrace.settings.base import Key, SettingError, Settings, check_keys, parse_settings, suggest
from headrace.settings.plugin_spec import PluginSpec
from headrace.store.hashing import digest

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Plugin)

GROUPS: dict[str, type[Plugin]] = {
    "kind": Kind,
    "source": Source,
    "augmenter": Augmenter,
    "converter": Converter,
    "filter": Filter,
    "objective": Objective,
    "scorer": Scorer,
    "exporter": Exporter,
}


@dataclass(frozen=True)
class PluginRef(Generic[P]):
    """A reference to a plugin with its settings, in plain values, so that it can be sent to a worker."""

    group: str
    """The type of plugin: a key of `GROUPS`."""
    name: str
    """An entry point's name, or `module:Class`."""
    folder: Path | None = None
    """The job's folder, in which `module` is looked for first."""
    values: dict[str, Any] = field(default_factory=dict)
    """The values of the plugin's `Settings`, as JSON."""

    @classmethod
    def find(cls, group: str, name: str, folder: Path | None, at: Key) -> "PluginRef[P]":
        """Import the named plugin, or raise a `SettingError` for the job key `at`."""
        ref = cls(group, name, folder)
        try:
            ref.load()
        except JobError as error:
            raise SettingError(at, str(error)) from None
        return ref

    @classmethod
    def from_spec(cls, group: str, spec: PluginSpec, folder: Path | None, at: Key) -> "PluginRef[P]":
        """Import an `InlinePlugin` and validate its keys. `values` has only those that are not defaults."""
        keys = dict(spec) if isinstance(spec, dict) else {"use": spec}
        ref = cls.find(group, keys.pop("use"), folder, at)
        check_keys(keys, [ref.plugin.Settings], at)
        changed = parse_settings(ref.plugin.Settings, keys, at).model_dump(exclude_defaults=True)
        # The values stay as they were written. A dump would reorder a set, and mask a secret.
        values = {key: to_jsonable_python(value) for key, value in keys.items() if key in changed}
        if values and "settings" not in inspect.signature(ref.plugin).parameters:
            raise SettingError(
                at,
                f"{ref.name} cannot be given {', '.join(values)}, because its __init__ has no parameter "
                "`settings`. Add one, and pass it to super().__init__.",
            )
        return replace(ref, values=values)

    @property
    def spec(self) -> PluginSpec:
        """The shortest way to write this reference in a job."""
        return {"use": self.name, **self.values} if self.values else self.name

    def create(self) -> P:
        """Instantiate an `InlinePlugin`. One that has no use for settings gets no arguments."""
        plugin: Any = self.plugin
        parameter = inspect.signature(plugin).parameters.get("settings")
        if parameter is None or not (plugin.Settings.model_fields or parameter.default is parameter.empty):
            return cast(P, plugin())
        instance = plugin(settings=self.settings)
        if self.values:  # a constructor that does not pass them on must not leave the defaults in place
            instance.settings = self.settings
        return cast(P, instance)

    @property
    def plugin(self) -> type[P]:
        return self.load()

    def load(self) -> type[P]:
        """Import the plugin and return its class, or raise `JobError`."""
        plugin_class = _import_plugin(self.group, self.name, self._local_file)
        if not (isinstance(plugin_class, type) and issubclass(plugin_class, GROUPS[self.group])):
            raise JobError(f"'{self.name}' is not a subclass of headrace.plugin.{self.group.title()}.")
        return cast(type[P], plugin_class)

    @property
    def settings(self) -> Settings:
        return self.plugin.Settings.model_validate(self.values)

    @property
    def code(self) -> tuple[str, int, str | None]:
        """Identifies the plugin's behaviour in cache keys. A file beside the job counts by its content."""
        return self.name, self.plugin.version, self._local_file and digest(self._local_file[1])

    @property
    def cache_key(self) -> object:
        """`code`, and the `values` that affect the result. Without any, it is `code` alone."""
        values = {key: value for key, value in self.values.items() if key not in self.plugin.Settings.passing}
        return (self.code, values) if values else self.code

    @cached_property
    def _local_file(self) -> tuple[Path, bytes] | None:
        """The path and content of a file beside the job. It is read once, and sent to other machines."""
        if self.folder is None or ":" not in self.name:
            return None
        file = self.folder / f"{self.name.partition(':')[0].replace('.', '/')}.py"
        return (file, file.read_bytes()) if file.is_file() else None


@cache
def list_installed(group: str) -> dict[str, EntryPoint]:
    """Return the entry points of one type of plugin, by name, without importing them."""
    return {entry_point.name: entry_point for entry_point in sorted(entry_points(group=f"headrace.{group}s"))}


def load_installed(group: str, first: str | None = None) -> Iterator[tuple[str, Any]]:
    """Import and yield the installed plugins of one type. One that fails is skipped with a warning."""
    for name in sorted(list_installed(group), key=lambda name: name != first):
        try:
            yield name, list_installed(group)[name].load()
        except Exception as error:
            log.warning("The %s '%s' cannot be imported: %s", group, name, error)


def _import_plugin(group: str, name: str, local: tuple[Path, bytes] | None) -> object:
    if name in list_installed(group):
        return list_installed(group)[name].load()
    module_name, _, class_name = name.partition(":")
    if not class_name:
        raise JobError(f"no {group} is named '{name}'. {suggest(name, list_installed(group))}")
    try:
        module = _import_file(*local) if local else importlib.import_module(module_name)
    except Exception as error:
        where = local[0] if local else f"'{module_name}', which is not a file beside the job"
        raise JobError(f"cannot import {where}: {type(error).__name__}: {error}") from None
    if not hasattr(module, class_name):
        raise JobError(f"'{module_name}' defines no '{class_name}'.")
    return getattr(module, class_name)


@cache
def _import_file(file: Path, text: bytes) -> ModuleType:
    """Execute a file beside the job as a module, once for each version of its content."""
    # Compiled from source: Python's bytecode cache goes by size and time, and can miss an edit.
    # Under this name, the file's logger is one of Headrace's own, whose lines reach the UI.
    module = ModuleType(f"headrace.local_{digest(bytes(file) + text)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(text, file, "exec"), module.__dict__)
    return module
