"""Validates a job's `export`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from headrace.plugin.exporter import Exporter
from headrace.plugin.registry import PluginRef
from headrace.settings.base import SettingError, parse_settings
from headrace.settings.job import ExportKeys
from headrace.settings.plugin_spec import PluginSpec


@dataclass(frozen=True)
class JobExport:
    """One entry of `export`."""

    name: str
    """Unique within the job, and safe as the name of a file."""
    ref: PluginRef[Exporter]


def build_exports(entries: Sequence[PluginSpec], folder: Path) -> tuple[JobExport, ...]:
    """Find each entry's exporter, and check that what it takes from another comes before it."""
    exports: dict[str, JobExport] = {}
    for index, entry in enumerate(entries):
        at = ("export", index)
        values = dict(entry) if isinstance(entry, dict) else {"use": entry}
        keys = parse_settings(ExportKeys, values, at)
        values.pop("name", None)
        ref = PluginRef[Exporter].from_spec("exporter", values, folder, at)
        if keys.name in exports:
            raise SettingError((*at, "name"), f"another export is also named '{keys.name}'.")
        converters = [name for name, each in exports.items() if each.ref.plugin.converts]
        try:
            ref.create().check_order(converters)
        except ValueError as error:
            raise SettingError(at, str(error)) from None
        stem = re.sub(r"[^\w-]+", "-", keys.use)
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        name = keys.name or next(name for name in names if name not in exports)
        exports[name] = JobExport(name, ref)
    return tuple(exports.values())
