"""What all plugins have in common: a version, settings, and notes for the account of records."""

from collections import Counter
from functools import cached_property
from typing import Any, ClassVar

from headrace.settings import base

Notes = Counter[str]
"""Counts of what a plugin repaired, cut or assumed, by description. They appear in the account of records."""


class Plugin:
    """The base of every plugin.

    A job names a plugin by its entry point, or as `module:Class` from a file beside the job. Pool workers
    import the plugin's module, so it should import torch only inside the methods that need it.
    """

    version: ClassVar[int] = 1
    """Part of every cache key. Raise it when the same input would give another output. A file beside the job
    is also keyed by its content, so there an edit is enough."""

    Settings: ClassVar[type[base.Settings]] = base.Settings
    """The plugin's keys in the job file, as a subclass of `headrace.plugin.Settings`."""


class InlinePlugin(Plugin):
    """A plugin whose settings stand inside the key that names it, as in `{use: NAME, key: value}`.

    A subclass that declares `Settings` reads them as `self.settings`. If it defines `__init__`, that takes
    `settings` and passes them on. One that declares no keys is created without arguments.
    """

    def __init__(self, settings: Any = None) -> None:
        super().__init__()
        if settings is not None:
            self.settings = settings

    @cached_property
    def settings(self) -> Any:
        """The instance of `Settings` that the constructor was given, or else the defaults."""
        return self.Settings()
