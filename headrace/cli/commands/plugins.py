"""`headrace plugins`: the plugins that entry points register."""

import json
from typing import TextIO, TypedDict, cast

from headrace.cli.flags import AsJson, Stdout


class PluginsResult(TypedDict):
    """The result of `headrace plugins`: for each of the registry's `GROUPS`, the descriptions by name."""

    kinds: dict[str, str]
    sources: dict[str, str]
    augmenters: dict[str, str]
    converters: dict[str, str]
    filters: dict[str, str]
    objectives: dict[str, str]
    scorers: dict[str, str]
    exporters: dict[str, str]


def plugins(*, as_json: AsJson = False, stdout: Stdout) -> None:
    """Import every installed plugin, and print its name and the first line of its docstring."""
    from headrace.plugin.registry import GROUPS

    descriptions = {group: _describe_plugins(group) for group in GROUPS}
    if as_json:
        result = cast(PluginsResult, {f"{group}s": descriptions[group] for group in GROUPS})
        print(json.dumps(result), file=stdout)
    else:
        _print_table(descriptions, stdout)


def _describe_plugins(group: str) -> dict[str, str]:
    from headrace.plugin.registry import list_installed

    descriptions = {}
    for name, entry_point in list_installed(group).items():
        try:
            descriptions[name] = (entry_point.load().__doc__ or "").strip().partition("\n")[0]
        except Exception as error:  # one broken package must not hide the others
            descriptions[name] = f"Cannot be imported: {error}"
    return descriptions


def _print_table(descriptions_by_group: dict[str, dict[str, str]], stdout: TextIO) -> None:
    from rich import box
    from rich.table import Table

    from headrace.cli.console import create_console

    table = Table("Type", "Name", "Description", box=box.SIMPLE_HEAD)
    for group, descriptions in descriptions_by_group.items():
        for name, description in descriptions.items():
            table.add_row(group, name, description)
    create_console(stdout).print(table)
