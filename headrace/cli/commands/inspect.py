"""`headrace inspect JOB`: the samples that the real steps give, in source order."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO, TypedDict

from cyclopts import ArgumentCollection, Group, Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFile, JobFlags, Stdout
from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.manifest import Manifest
    from headrace.reports.samples import Sample
    from headrace.store.paths import StorePath
    from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class InspectResult(TypedDict):
    """One line of `headrace inspect --json`. The keys of the kind's `View.fields` follow these."""

    source: str
    record: str
    """The origin of the sample's record, such as FILE:LINE."""
    split: str


def _refuse_both(arguments: ArgumentCollection) -> None:
    if sum(argument.has_tokens for argument in arguments) > 1:
        raise ValueError("Give --limit or --all, not both.")


_LIMIT_OR_ALL = Group(validator=_refuse_both)


def inspect(
    job: JobFile,
    /,
    *,
    limit: Annotated[
        int, POSITIVE, Parameter(group=_LIMIT_OR_ALL, help="The number of samples to show. Default: 5.")
    ] = 5,
    show_all: Annotated[
        bool, Parameter(name="--all", group=_LIMIT_OR_ALL, help="Show every sample.")
    ] = False,
    write: Annotated[
        Path | None, Parameter(metavar="FOLDER", help="Also save the samples, if they are not text.")
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Print the job's first samples with their trained tokens marked, without using Prefect."""
    if not show_all:  # a pool would take longer to start than the first parts take to build
        flags = replace(flags, workers=flags.workers or 1)
    with flags.open_workspace(job) as workspace:
        workspace.check()
        workspace.resolve_recipes()  # an error in the template shows before any download
        samples = _build_samples(workspace, None if show_all else limit)
        if write:
            samples = _save_samples(samples, write)
        if flags.as_json:
            _print_json_lines(samples, stdout)
        else:
            _print_samples(samples, stdout)


def _build_samples(workspace: "Workspace", limit: int | None) -> Iterable["Sample"]:
    """Return the first `limit` samples, or all for None. Builds more parts only while there are too few."""
    from headrace.flows.prepare import prepare_data
    from headrace.manifest import read_manifest
    from headrace.reports.samples import iter_samples

    max_parts = None if limit is None else 1
    while True:
        prepared = prepare_data(workspace, max_parts)
        manifest = read_manifest(prepared.manifest)[1]
        if prepared.first_incomplete_source is None or max_parts is None:
            _log_drops(manifest, prepared.manifest)
            return islice(iter_samples(workspace, manifest, manifest.sources), limit)
        # Later sources must wait, because the unbuilt parts of the first incomplete one come before them.
        sources = manifest.sources[: prepared.first_incomplete_source + 1]
        samples = list(islice(iter_samples(workspace, manifest, sources), limit))
        if len(samples) == limit:
            _log_drops(manifest, prepared.manifest)
            return samples
        max_parts *= 4


def _log_drops(manifest: "Manifest", path: "StorePath") -> None:
    from headrace.manifest import drops_path
    from headrace.shards.accounting import sum_accounts

    account = sum_accounts(source.account for source in manifest.sources)
    if account.dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in account.dropped.items())
        log.info(f"Dropped, of {account.read:,} records read: {reasons}. See {drops_path(path)}")


def _save_samples(samples: Iterable["Sample"], folder: Path) -> Iterator["Sample"]:
    """Yield each sample after writing its files, such as MIDI, into `folder`."""
    from headrace.store.paths import write_file

    for number, sample in enumerate(samples, 1):
        if not sample.view.files:
            raise JobError(f"--write: the samples of {sample.source} are text, so there is nothing to save.")
        name = re.sub(r"[^\w-]+", "-", sample.record.rpartition("/")[2])
        for suffix, render in sample.view.files.items():
            try:
                write_file(folder / f"{number:04d}-{name}{suffix}", render())
            except OSError as error:
                raise JobError(f"--write: cannot write in {folder}: {error.strerror}.") from None
        yield sample


def _print_json_lines(samples: Iterable["Sample"], stdout: TextIO) -> None:
    for sample in samples:
        result: InspectResult = {"source": sample.source, "record": sample.record, "split": sample.split}
        print(json.dumps({**result, **sample.view.fields}), file=stdout)


def _print_samples(samples: Iterable["Sample"], stdout: TextIO) -> None:
    from rich.text import Text

    from headrace.cli.console import PipedConsole
    from headrace.strings.escape import escape_control_chars

    console = PipedConsole(file=stdout, highlight=False, soft_wrap=True)
    has_color = console.color_system and not console.no_color

    def style_span(text: str, is_trained: bool) -> tuple[str, str]:
        """Return a span's text and style. Without colour, as in a pipe, brackets mark what is trained."""
        text = escape_control_chars(text)
        if is_trained:
            return text if has_color else f"⟦{text}⟧", "bold green"
        return text, "dim"

    console.print(Text.assemble("Trained tokens look ", style_span("like this", True), "."))
    for sample in samples:
        suffix = " (held out)" if sample.split == "held_out" else ""
        console.print(Text(escape_control_chars(f"\n── {sample.record}{suffix}"), "bold blue"))
        console.print(Text.assemble(*(style_span(*span) for span in sample.view.segments)))
