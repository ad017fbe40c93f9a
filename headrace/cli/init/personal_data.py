"""Counts the personal data in a drafted job's sources, without storing any of it."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from headrace.errors import JobError
from headrace.plugin.registry import PluginRef
from headrace.plugin.transform import RawFilter
from headrace.plugins.filters.redactor import CHANGED_NOTE, VALUE_NOTE
from headrace.shards.parts import PART_BYTES, bundle_pieces
from headrace.steps.screen import Screen
from headrace.workspace import Workspace

_SMALL_PART_BYTES = 32 << 10  # what a part counts for if each holds one document


def count_personal_data(workspace: Workspace, max_parts: int) -> dict[str, int]:
    """Return how many values of each type `redact` would replace in the first parts of each source.

    If there are any, `records` says how many records have one.
    """
    notes, redact = Counter[str](), PluginRef[RawFilter].find("filter", "redact", None, ("filters",))
    for source in workspace.job.sources:
        screen = replace(Screen.for_source(workspace, source), filters=(redact,))
        reader, context = workspace.open_source(source)
        with suppress(JobError):  # MIDI cannot be redacted, and the trial reports any other fault
            bundles = bundle_pieces(reader.cut(context), reader.part_bytes)
            for origins, pieces in islice(
                bundles, max_parts * (PART_BYTES // max(reader.part_bytes or PART_BYTES, _SMALL_PART_BYTES))
            ):
                for origin, piece in zip(origins, pieces, strict=True):
                    screen.apply(origin, piece, notes)
    counts = {
        note.removeprefix(VALUE_NOTE): n for note, n in notes.most_common() if note.startswith(VALUE_NOTE)
    }
    return counts and {"records": notes[CHANGED_NOTE], **counts}


def suggest_redaction(counts: dict[str, int]) -> str:
    types = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if name != "records")
    records = "1 record holds" if counts["records"] == 1 else f"{counts['records']:,} records hold"
    return f"{records} personal data ({types}). `filters: [redact]` keeps it out of the store and the model."
