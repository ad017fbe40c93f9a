"""`headrace inspect`: the samples that the real steps give, in source order."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.text import Text

from headrace.errors import JobError
from headrace.flows.prepare import prepare_data
from headrace.manifest import Manifest, drops_file, read_manifest
from headrace.reports.samples import Sample, iter_samples
from headrace.shards.accounting import sum_accounts
from headrace.store.paths import StorePath, write_file
from headrace.strings.escape import escape_control_chars
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class PipedConsole(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # `rich` would exit with 1, though `| head` is no fault


def first(workspace: Workspace, limit: int | None) -> Iterable[Sample]:
    """Builds only as many parts as it takes to show `limit` samples."""
    max_parts = None if limit is None else 1
    while True:
        prepared = prepare_data(workspace, max_parts)
        manifest = read_manifest(prepared.manifest)[1]
        if prepared.incomplete is None or max_parts is None:
            _log_drops(manifest, prepared.manifest)
            return islice(iter_samples(workspace, manifest, manifest.sources), limit)
        found = list(
            islice(iter_samples(workspace, manifest, manifest.sources[: prepared.incomplete + 1]), limit)
        )
        if len(found) == limit:
            _log_drops(manifest, prepared.manifest)
            return found
        max_parts *= 4


def saved(samples: Iterable[Sample], folder: Path) -> Iterator[Sample]:
    """Writes each sample's files as it passes."""
    for number, each in enumerate(samples, 1):
        if not each.view.files:
            raise JobError(f"--write: the samples of {each.source} are text, so there is nothing to save.")
        name = re.sub(r"[^\w-]+", "-", each.record.rpartition("/")[2])
        for suffix, make in each.view.files.items():
            try:
                write_file(folder / f"{number:04d}-{name}{suffix}", make())
            except OSError as error:
                raise JobError(f"--write: cannot write in {folder}: {error.strerror}.") from None
        yield each


def write_json(samples: Iterable[Sample], output: TextIO) -> None:
    for each in samples:
        line = {"source": each.source, "record": each.record, "split": each.split, **each.view.fields}
        print(json.dumps(line), file=output)


def write_text(samples: Iterable[Sample], output: TextIO) -> None:
    console = PipedConsole(file=output, highlight=False, soft_wrap=True)
    # Without colour, as in a pipe, brackets mark what is trained.
    trained = "{}" if console.color_system and not console.no_color else "⟦{}⟧"
    console.print(Text.assemble("Trained tokens look ", (trained.format("like this"), "bold green"), "."))
    for each in samples:
        held = " (held out)" if each.split == "held_out" else ""
        console.print(Text(escape_control_chars(f"\n── {each.record}{held}"), "bold blue"))
        parts = [
            (trained.format(escape_control_chars(text)), "bold green")
            if on
            else (escape_control_chars(text), "dim")
            for text, on in each.view.segments
        ]
        console.print(Text.assemble(*parts))


def _log_drops(manifest: Manifest, path: StorePath) -> None:
    account = sum_accounts(source.account for source in manifest.sources)
    if account.dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in account.dropped.items())
        log.info(f"Dropped, of {account.read:,} records read: {reasons}. See {drops_file(path)}")
