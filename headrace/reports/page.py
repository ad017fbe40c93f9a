"""A run's report: one HTML page that needs nothing else. docs/how-to/trace-a-run.md says what it shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice, zip_longest
from typing import Any

import jinja2
import numpy as np
import yaml
from markupsafe import Markup

from headrace.manifest import read_drops
from headrace.reports import charts
from headrace.reports.excerpts import excerpts
from headrace.reports.lineage import RunSegment, run_segments
from headrace.reports.samples import Sample, iter_samples
from headrace.runs.history import RunRecord, history_of
from headrace.runs.metrics import read_metrics
from headrace.shards import accounting
from headrace.shards.accounting import Account, DropLine
from headrace.store.paths import StorePath, write_file
from headrace.strings.escape import escape_control_chars
from headrace.workspace import Workspace

_DROPS, _SAMPLES, _SEGMENTS = 3, 2, 60


@dataclass(frozen=True)
class _Source:
    name: str
    account: Account
    tokens: int
    trained_tokens: int
    seen: float
    """Its tokens times the epochs that the run made of it."""
    fill: float | None
    unit: str
    histogram: Markup | None
    drops: dict[str, list[tuple[DropLine, str]]]
    """By reason, the first few, each with its raw text if that can be had."""
    samples: list[Sample]


def write_page(workspace: Workspace, record: RunRecord, outcome: Mapping[str, Any]) -> StorePath:
    """`outcome` is the run's report, as `--json` prints it."""
    folder = history_of(workspace).model(record.run).parent
    parts = list(run_segments(workspace.store, record.run))
    before, after = record.metrics["before"], record.metrics["after"]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"n": "{:,}".format, "short": shorten, "score": _score}
    environment.finalize = lambda value: escape_control_chars(value) if type(value) is str else value
    text = environment.from_string((files(__package__) / "page.html").read_text("utf-8")).render(
        name=workspace.job.name,
        model=workspace.job.model,
        job=yaml.safe_dump(workspace.job.raw_values, sort_keys=False, allow_unicode=True),
        record=record,
        outcome=outcome,
        scores=[(name, before.get(name), x) for name, x in after.items() if isinstance(x, int | float)],
        curves={name: Markup(svg) for name, svg in run_curves(folder, record.metrics).items()},
        sources=[_source(workspace, parts, number) for number in range(len(parts[0].manifest.sources))],
        excluded=parts[0].manifest.excluded,
        most_segments=_SEGMENTS,
    )
    write_file(folder / "report.html", text.encode())
    return folder / "report.html"


def run_curves(run: StorePath, metrics: Mapping[str, Any]) -> dict[str, str]:
    """By name, the chart of the loss, and of the first other score that is taken on held-out data."""
    lines, found = read_metrics(run), {}
    last = max((line["step"] for line in lines), default=0)
    first = next((name for name, x in metrics["after"].items() if isinstance(x, float)), "loss")
    for name in dict.fromkeys(["loss", first]):
        trained = [(line["step"], line[name]) for line in lines if name in line]
        held = [(line["step"], line.get(f"held_out/{name}")) for line in lines]
        held += [(0, metrics["before"].get(name)), (last, metrics["after"].get(name))]
        found[name] = charts.curves(
            trained, [(x, y) for x, y in held if y is not None], label="A curve by step"
        )
    return found


def shorten(text: str, most: int = 700) -> str:
    return (
        text if len(text) <= most else f"{text[: most // 2]} [{len(text) - most:,} more] {text[-most // 2 :]}"
    )


def _source(workspace: Workspace, parts: Sequence[RunSegment], number: int) -> _Source:
    entries = [each.manifest.sources[number] for each in parts]
    manifest, name = parts[0].manifest, entries[0].name
    kind = workspace.kind(manifest, entries[0].kind)
    counted = zip_longest(*(kind.lengths(entry).tolist() for entry in entries), fillvalue=0)
    counts = np.array(list(map(sum, counted)))
    epochs = [each.plan.epochs_by_source(each.steps).get(number, 0) if each.plan else 0 for each in parts]
    return _Source(
        name,
        accounting.sum_accounts(entry.account for entry in entries),
        sum(entry.tokens for entry in entries),
        sum(entry.trained_tokens for entry in entries),
        sum(entry.tokens * passes for entry, passes in zip(entries, epochs, strict=True)),
        manifest.fill(entries) if manifest.capacity > 1 else None,
        kind.unit,
        Markup(charts.histogram(counts, label="A histogram of lengths")) if counts.any() else None,
        _drops(workspace, parts, name),
        list(islice(iter_samples(workspace, manifest, entries), _SAMPLES)),
    )


def _drops(
    workspace: Workspace, parts: Sequence[RunSegment], source: str
) -> dict[str, list[tuple[DropLine, str]]]:
    found: dict[str, list[DropLine]] = defaultdict(list)
    for line in (line for each in parts for line in read_drops(each.path) if line.source == source):
        if len(found[line.reason]) < _DROPS:
            found[line.reason].append(line)
    raw = excerpts(
        workspace, parts[0].path.stem, source, {line.record for each in found.values() for line in each}
    )
    return {reason: [(line, raw.get(line.record, "")) for line in lines] for reason, lines in found.items()}


def _score(value: float | None) -> str:
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
