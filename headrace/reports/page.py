"""A run's report: one self-contained HTML page. docs/how-to/trace-a-run.md says what it shows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

import numpy as np
import yaml
from markupsafe import Markup

from headrace.manifest import find_prepared, read_drops
from headrace.reports import charts
from headrace.reports.excerpts import find_excerpts
from headrace.reports.queries import find_query_changes, list_baselines
from headrace.reports.results import TrainResult
from headrace.reports.samples import Sample, iter_samples
from headrace.reports.templates import render
from headrace.runs.history import history_of
from headrace.runs.lineage import RunSegment, iter_segments
from headrace.runs.metrics import read_metrics
from headrace.runs.replies import load_changes
from headrace.runs.run_record import RunRecord
from headrace.runs.sampled import SampledRound, SampledRounds
from headrace.runs.suspects import load_suspects
from headrace.scores import RunMetrics, list_confusions
from headrace.shards import accounting
from headrace.shards.accounting import Account, DropLine
from headrace.store.paths import StorePath, write_file
from headrace.workspace import Workspace

_MAX_DROPS_PER_REASON = 3
_MAX_SAMPLES_PER_SOURCE = 2
_MAX_SPANS_PER_SAMPLE = 60
_POLICY_METRICS = ("kl", "entropy", "length", "clipped")

_DropExamples = dict[str, list[tuple[DropLine, str]]]
"""The first few drops for each reason, each with the record's raw text, or "" if that is not available."""


@dataclass(frozen=True)
class _SourceSummary:
    """What the page shows of one source, added up over the run's segments."""

    name: str
    account: Account
    tokens: int
    trained_tokens: int
    tokens_seen: float
    """`tokens` times the number of epochs that the run made over this source."""
    fill: float | None
    """The fraction of the packed rows that is not padding. None if a row holds one sample."""
    unit: str
    histogram: Markup | None
    drops: _DropExamples
    samples: list[Sample]


def write_page(workspace: Workspace, record: RunRecord, result: TrainResult) -> StorePath:
    """Write report.html into a finished run's folder, and a copy for the history. Return its path."""
    job, history = workspace.job, history_of(workspace)
    folder = history.model(record.run).parent
    segments = list(iter_segments(workspace.store, record.run))
    manifest = segments[0].manifest
    before, after = record.metrics["before"], record.metrics["after"]
    scores = [
        (name, before.get(name), value) for name, value in after.items() if isinstance(value, int | float)
    ]
    page = render(
        "page.html",
        name=job.name,
        model=job.model,
        job=yaml.safe_dump(job.raw_values, sort_keys=False, allow_unicode=True),
        record=record,
        result=result,
        scores=scores,
        baselines=list_baselines(after),
        caveat=after.get("caveat"),
        queries=find_query_changes(record.metrics),
        curves={
            name: Markup(svg) for name, svg in plot_run_curves(folder, record.metrics, record.steps).items()
        },
        changes=load_changes(folder),
        sampled=_choose_early_and_late(SampledRounds(folder).read_all()),
        suspects=load_suspects(folder),
        files=after.get("files"),
        confusions=list_confusions(after),
        sources=[_summarize_source(workspace, segments, number) for number in range(len(manifest.sources))],
        excluded=manifest.excluded,
        max_spans=_MAX_SPANS_PER_SAMPLE,
    )
    path = folder / "report.html"
    write_file(path, page)
    write_file(history.report(record.run), page)
    return path


def _choose_early_and_late(rounds: list[SampledRound]) -> list[SampledRound]:
    quoted = [entry for entry in rounds if entry.quotes]
    return quoted[:1] + quoted[1:][-1:]


def plot_run_curves(run_folder: StorePath, metrics: RunMetrics, steps: int) -> dict[str, str]:
    """Return SVG charts by metric name: the loss, the first held-out score, and a policy's own metrics."""
    lines = read_metrics(run_folder)
    first_score = next((name for name, value in metrics["after"].items() if isinstance(value, float)), "loss")
    curves = {}
    for name in dict.fromkeys(
        ["loss", first_score, *(name for name in _POLICY_METRICS if any(name in line for line in lines))]
    ):
        train = [(line["step"], line[name]) for line in lines if name in line]
        held_out = [
            (line["step"], line.get(f"{split}/{name}"))
            for line in lines
            for split in ("held_out", "validation")
        ]
        held_out += [(0, metrics["before"].get(name)), (steps, metrics["after"].get(name))]
        measured = [(step, value) for step, value in held_out if value is not None]
        curves[name] = charts.plot_curve(train, measured, label="A curve by step")
    return curves


def _summarize_source(workspace: Workspace, segments: Sequence[RunSegment], number: int) -> _SourceSummary:
    """Collect the figures and examples of the source that has this position in the run's manifests."""
    entries = [segment.manifest.sources[number] for segment in segments]
    manifest = segments[0].manifest
    name = entries[0].name
    kind = workspace.create_kind(manifest, entries[0].kind)
    histograms = (kind.lengths(entry).tolist() for entry in entries)
    length_counts = np.array(list(map(sum, zip_longest(*histograms, fillvalue=0))))
    histogram = None
    if length_counts.any():
        histogram = Markup(charts.plot_histogram(length_counts, label="A histogram of lengths"))
    epochs_by_segment = [
        segment.plan.epochs_by_source(segment.steps).get(number, 0) if segment.plan else 0
        for segment in segments
    ]
    return _SourceSummary(
        name=name,
        account=accounting.sum_accounts(entry.account for entry in entries),
        tokens=sum(entry.tokens for entry in entries),
        trained_tokens=sum(entry.trained_tokens for entry in entries),
        tokens_seen=sum(
            entry.tokens * epochs for entry, epochs in zip(entries, epochs_by_segment, strict=True)
        ),
        fill=manifest.packing_efficiency(entries) if manifest.capacity > 1 else None,
        unit=kind.unit,
        histogram=histogram,
        drops=_find_drop_examples(workspace, segments, name),
        samples=list(islice(iter_samples(workspace, manifest, entries), _MAX_SAMPLES_PER_SOURCE)),
    )


def _find_drop_examples(
    workspace: Workspace, segments: Sequence[RunSegment], source_name: str
) -> _DropExamples:
    by_reason: dict[str, list[DropLine]] = defaultdict(list)
    for segment in segments:
        for drop in read_drops(segment.manifest_path):
            if drop.source == source_name and len(by_reason[drop.reason]) < _MAX_DROPS_PER_REASON:
                by_reason[drop.reason].append(drop)
    records = {drop.record for drops in by_reason.values() for drop in drops}
    excerpts = find_excerpts(workspace, find_prepared(segments[0].manifest_path).stem, source_name, records)
    return {
        reason: [(drop, excerpts.get(drop.record, "")) for drop in drops]
        for reason, drops in by_reason.items()
    }
