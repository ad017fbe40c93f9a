"""The classes that plugins implement. docs/reference/plugins.md lists what is stable."""

from headrace.errors import Drop, Invalid
from headrace.plugin.base import Notes
from headrace.plugin.exporter import Exporter, Release
from headrace.plugin.guess import Guess, Peek, Remedy
from headrace.plugin.kind import Generation, Kind, Tokenized, View
from headrace.plugin.objective import Objective
from headrace.plugin.reply import Reply, ToolCall
from headrace.plugin.scorer import Scorer
from headrace.plugin.source import Source, SourceContext
from headrace.plugin.transform import Augmenter, Converter, Filter
from headrace.settings.base import Settings
from headrace.shards.parts import Origin, Piece

__all__ = [
    "Augmenter",
    "Converter",
    "Drop",
    "Exporter",
    "Filter",
    "Generation",
    "Guess",
    "Invalid",
    "Kind",
    "Notes",
    "Objective",
    "Origin",
    "Peek",
    "Piece",
    "Release",
    "Remedy",
    "Reply",
    "Scorer",
    "Settings",
    "Source",
    "SourceContext",
    "Tokenized",
    "ToolCall",
    "View",
]
