"""What `headrace history` tells of a job: its nights, and what people have done in between."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import TypedDict

from msgspec import to_builtins

from headrace.errors import JobError
from headrace.manifest import manifest_path, read_manifest
from headrace.reports.results import GateFigures, RecordCounts, ScoreFigures, count_records, to_json_values
from headrace.reports.trends import Trend, find_trends
from headrace.runs.ancestry import find_parent
from headrace.runs.erasures import read_erasures
from headrace.runs.history import History
from headrace.runs.metrics import TrainingTotals, sum_metrics
from headrace.runs.night_scores import read_night_scores
from headrace.runs.run_record import Outcome, RunRecord
from headrace.runs.settings_diff import diff_settings
from headrace.shards.accounting import Account

MAX_CHARTED_NIGHTS = 120
"""Only the latest nights are charted, since every held-out record's score on each of them is read."""


class SharedScores(TypedDict):
    """A metric on the held-out records that a span of nights has in common."""

    new: float | None
    current: float | None
    """Of the model that was current when the new one was judged."""
    records: int
    since: int
    """The span's first night. Scores can be compared only if they agree in this."""


class Event(TypedDict):
    """What has happened to a run's model besides the night's verdict, such as a rollback to it."""

    time: str
    text: str


class Night(TypedDict):
    """A finished run. Times are in ISO 8601."""

    night: int
    """Its number, from 1."""
    run: str
    time: str
    steps: int
    started_from: str | None
    """The run whose model it continued, or None for the base model."""
    training: TrainingTotals | None
    """Its cost. None for a run of release 0.1.0 that `gc` has freed."""
    outcome: Outcome
    verdict: str
    current: bool
    gate: GateFigures | None
    comparison: list[ScoreFigures]
    shared: dict[str, SharedScores]
    """By metric, for all sources together."""
    sources: dict[str, RecordCounts]
    warnings: list[str]
    settings: list[str]
    """A line for each setting that differs from the night before."""
    events: list[Event]
    model: str | None
    """None if `gc` has freed it."""
    report: str | None


class HistoryResult(TypedDict):
    """The result of `headrace history`."""

    runs: list[Night]
    """Oldest first."""
    page: str
    pinned: bool


@dataclass(frozen=True)
class Timeline:
    """A job's nights, oldest first, and their metrics over time."""

    nights: list[Night]
    trends: list[Trend]


def read_timeline(history: History) -> Timeline:
    """Collect a job's nights from its folder, which `gc` leaves alone."""
    records = sorted(history.runs(), key=lambda record: record.finish_time)
    charted = list(enumerate(records, 1))[-MAX_CHARTED_NIGHTS:]
    scores = {number: read_night_scores(history, record.run) for number, record in charted}
    trends = find_trends({number: each for number, each in scores.items() if each})
    changes = [[], *(diff_settings(old.settings, new.settings) for old, new in pairwise(records))]
    events, current = _list_events(history, records), history.current

    nights: list[Night] = []
    for number, record in enumerate(records, 1):
        model, report = history.model(record.run), history.report(record.run)
        decision = record.main_decision
        nights.append(
            {
                "night": number,
                "run": record.run,
                "time": to_builtins(record.finish_time),
                "steps": record.steps,
                "started_from": find_parent(history, record.run),
                "training": record.training or (sum_metrics(model.parent, None) if model.exists() else None),
                "outcome": decision.outcome,
                "verdict": decision.verdict,
                "current": record.run == current,
                "gate": to_json_values(decision.gate_result),
                "comparison": to_json_values(decision.comparison),
                "shared": _find_shared_scores(trends, number),
                "sources": {name: count_records(data) for name, data in _find_data(history, record).items()},
                "warnings": record.warnings,
                "settings": changes[number - 1],
                "events": [
                    {"time": to_builtins(time), "text": text}
                    for time, run, text in events
                    if run == record.run
                ],
                "model": str(model) if model.exists() else None,
                "report": str(report) if report.exists() else None,
            }
        )
    return Timeline(nights, trends)


def _find_shared_scores(trends: list[Trend], night: int) -> dict[str, SharedScores]:
    return {
        trend.metric: {
            "new": point.new,
            "current": point.current,
            "records": span.units,
            "since": span.points[0].night,
        }
        for trend in trends
        if trend.source is None
        for span in trend.spans
        for point in span.points
        if point.night == night
    }


def _find_data(history: History, record: RunRecord) -> dict[str, Account]:
    """Return the account of each source. A run of release 0.1.0 has it only while its manifest is kept."""
    if record.data:
        return record.data
    try:
        sources = read_manifest(manifest_path(history.store, record.manifest))[1].sources
    except JobError:
        return {}
    return {source.name: source.account for source in sources}


def _list_events(history: History, records: list[RunRecord]) -> list[tuple[datetime, str, str]]:
    """Return the time, the run and the text of every event, in order."""
    events = []
    for record in records:
        main = record.main_decision
        for decision in (*record.earlier, record.decision):
            if decision.time != main.time:
                label = "An earlier verdict" if decision.time < main.time else "A later verdict"
                events.append((decision.time, record.run, f"{label}: {decision.verdict}"))
    replaced = None
    for promotion in history.promotions():
        if promotion.by != "run":
            action = "Rolled back to this model" if promotion.by == "going back" else "Promoted by hand"
            text = f"{action}, in place of {replaced}." if replaced else f"{action}."
            events.append((promotion.time, promotion.run, text))
        replaced = promotion.run
    events += [
        (pin.time, pin.run, "Pinned." if pin.is_pinned else "Unpinned.") for pin in history.pin_changes()
    ]
    events += [
        (erasure.time, run, "Marked: its model has learnt from records that are erased.")
        for erasure in read_erasures(history)
        for run in erasure.runs
    ]
    return sorted(events)
