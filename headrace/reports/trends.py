"""Each metric over a job's nights, on held-out records that all the compared models share.

The held-out set changes as data comes and goes, so two nights' own scores cannot be compared. Nights are
grouped into *spans*, and every score of a span is taken on the units that all of its nights have.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.runs.night_scores import NightScores, Series
from headrace.shards.topics import Keys

_MIN_SHARE_OF_FIRST = 0.5
"""A span ends before it would lose more of its first night's units than this."""
_MIN_SHARE_OF_LAST = 0.1
"""It also ends when the held-out set has outgrown it, since a larger set shows smaller changes."""


class NightPoint(NamedTuple):
    """One night's scores on the units of its span. A score that is missing or not finite is None."""

    night: int
    new: float | None
    current: float | None


@dataclass(frozen=True)
class Span:
    """Consecutive nights whose scores can be compared."""

    units: int
    points: list[NightPoint]


@dataclass(frozen=True)
class Trend:
    """One metric of one source, or for None of all together."""

    metric: str
    source: str | None
    spans: list[Span]


class _Night(NamedTuple):
    number: int
    scoring: str
    series: Series

    @property
    def keys(self) -> Keys:
        return np.frombuffer(self.series.keys, "<u8")


def find_trends(nights: Mapping[int, NightScores]) -> list[Trend]:
    """Return a trend for each metric and source that any night has scored. `nights` is by rising number."""
    by_series: dict[tuple[str, str | None], list[_Night]] = defaultdict(list)
    for number, scores in nights.items():
        for series in scores.series:
            if series.keys:
                by_series[series.metric, series.source].append(_Night(number, scores.scoring, series))
    return [Trend(*name, list(_iter_spans(scored))) for name, scored in by_series.items()]


def _iter_spans(nights: list[_Night]) -> Iterator[Span]:
    members, shared = nights[:1], nights[0].keys
    for night in nights[1:]:
        narrowed = np.intersect1d(shared, night.keys, assume_unique=True)
        needed = max(_MIN_SHARE_OF_FIRST * len(members[0].keys), _MIN_SHARE_OF_LAST * len(night.keys))
        if night.scoring == members[0].scoring and len(narrowed) >= needed:
            members, shared = [*members, night], narrowed
        else:
            yield _score_span(members, shared)
            members, shared = [night], night.keys
    yield _score_span(members, shared)


def _score_span(nights: list[_Night], shared: Keys) -> Span:
    return Span(len(shared), [_score_night(night, shared) for night in nights])


def _score_night(night: _Night, shared: Keys) -> NightPoint:
    positions = np.searchsorted(night.keys, shared)
    weight = np.frombuffer(night.series.weights, "<f8")[positions].sum()

    def score(totals: bytes) -> float | None:
        value = float(np.frombuffer(totals, "<f8")[positions].sum() / weight) if totals else math.nan
        return value if math.isfinite(value) else None

    return NightPoint(night.number, score(night.series.new), score(night.series.current))
