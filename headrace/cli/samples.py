"""`headrace inspect`: the samples that the real steps give, in source order."""

import heapq
import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
from rich.text import Text

from headrace import steps
from headrace.accounts import total
from headrace.cli.terminal import PipedConsole, printable
from headrace.errors import JobError
from headrace.flows import order
from headrace.groups import OpenGroup
from headrace.manifest import Manifest, SourceEntry, Split, drops_file, read_manifest
from headrace.parts import Ledger
from headrace.plans.plan import Row
from headrace.plugin import View
from headrace.store import Store, write_file
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    source: str
    record: str
    split: Split
    view: View


def first(workspace: Workspace, limit: int | None) -> Iterable[Sample]:
    """Builds only as many parts as it takes to show `limit` samples."""
    max_parts = None if limit is None else 1
    while True:
        prepared = order.build(steps, workspace, max_parts)
        manifest = read_manifest(prepared.manifest)[1]
        if prepared.incomplete is None or max_parts is None:
            _log_drops(manifest, prepared.manifest)
            return islice(_samples(workspace, manifest, manifest.sources), limit)
        found = list(
            islice(_samples(workspace, manifest, manifest.sources[: prepared.incomplete + 1]), limit)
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
        console.print(Text(printable(f"\n── {each.record}{held}"), "bold blue"))
        parts = [
            (trained.format(printable(text)), "bold green") if on else (printable(text), "dim")
            for text, on in each.view.segments
        ]
        console.print(Text.assemble(*parts))


def _log_drops(manifest: Manifest, path: Path) -> None:
    account = total(source.account for source in manifest.sources)
    if account.dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in account.dropped.items())
        log.info(f"Dropped, of {account.read:,} records read: {reasons}. See {drops_file(path)}")


def _samples(workspace: Workspace, manifest: Manifest, sources: list[SourceEntry]) -> Iterator[Sample]:
    store = workspace.store
    for source in sources:
        plugin = workspace.job.kinds[source.kind].plugin
        kind = plugin(manifest.recipes[source.kind], plugin.Options(), store)
        both = (_in_order(store, source, split) for split in ("train", "held_out"))
        for _, origin, split, row in heapq.merge(*both, key=lambda each: each[0]):
            yield Sample(source.name, origin, split, kind.show(source, row))


def _in_order(
    store: Store, source: SourceEntry, split: Split
) -> Iterator[tuple[tuple[int, int], str, Split, Row]]:
    """Each sample of a split: (its shard's number, its row there), its origin, the split, and itself."""
    entries = enumerate(source.shards)
    for group in source.groups(split):
        index, member = OpenGroup(store, group), 0
        for name, (shard, rows) in zip(group.shards, index.by_shard(), strict=True):
            # Equal parts have equal shards, so a name can occur more than once.
            number, entry = next(pair for pair in entries if pair[1].shard == name)
            ledger = store.get_value(entry.ledger, Ledger)
            for row, record in zip(rows.tolist(), shard.column("record")[rows].tolist(), strict=True):
                yield (
                    (number, row),
                    ledger.origin(entry.origins, record),
                    split,
                    Row(group=index, members=np.array([member])),
                )
                member += 1
