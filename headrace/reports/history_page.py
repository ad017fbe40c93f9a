"""A job's history as one self-contained HTML page. docs/how-to/read-the-history.md says what it shows."""

import logging

from markupsafe import Markup

from headrace.reports import charts
from headrace.reports.history import MAX_CHARTED_NIGHTS, Night, Timeline, read_timeline
from headrace.reports.templates import render
from headrace.reports.trends import Trend
from headrace.runs.history import History
from headrace.store.paths import StorePath, write_file

log = logging.getLogger(__name__)


def write_history_page(history: History, job_name: str, timeline: Timeline) -> StorePath:
    """Write history.html into the job's folder, and return its path."""
    charted = timeline.nights[-MAX_CHARTED_NIGHTS:]
    sources = dict.fromkeys(name for night in charted for name in night["sources"])
    page = render(
        "history.html",
        name=job_name,
        nights=timeline.nights,
        is_pinned=history.is_pinned,
        num_charted=len(charted),
        trends=[(trend, _plot_trend(trend, charted)) for trend in timeline.trends],
        volumes={name: _plot_volume(name, charted) for name in sources},
    )
    path = history.folder / "history.html"
    write_file(path, page)
    return path


def refresh_history_page(history: History, job_name: str) -> str | None:
    """Write the page and return its path, or warn. No run or rollback should fail for want of it."""
    try:
        history.keep_reports()
        return str(write_history_page(history, job_name, read_timeline(history)))
    except Exception as error:
        log.warning("The job's history page was not written: %r", error)
        return None


def _plot_trend(trend: Trend, nights: list[Night]) -> Markup:
    outcomes = {night["night"]: night["outcome"] for night in nights}
    spans = [
        [
            charts.NightMark(point.night, point.new, point.current, outcomes[point.night])
            for point in span.points
        ]
        for span in trend.spans
    ]
    width = charts.HALF_WIDTH if trend.source else charts.FULL_WIDTH
    return Markup(charts.plot_nights(spans, list(outcomes), width=width, label="A score by night"))


def _plot_volume(source: str, nights: list[Night]) -> Markup:
    stacks = {night["night"]: (0, 0, 0) for night in nights}
    for night in nights:
        if counts := night["sources"].get(source):
            stacks[night["night"]] = counts["kept"], counts["held_out"], sum(counts["dropped"].values())
    return Markup(charts.plot_stacks(stacks, label="Records by night"))
