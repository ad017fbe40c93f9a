"""Draws charts as SVG. Nothing here is escaped, so a chart must never hold a user's text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Points = Sequence[tuple[float, float]]

_MARGIN_LEFT = 58
_MARGIN_RIGHT = 24
_MARGIN_TOP = 12
_MARGIN_BOTTOM = 40
_MAX_LINE_POINTS = 300
_MAX_BINS = 32
_BLUE = "#2563c9"
_ORANGE = "#d9730d"


def plot_curve(train: Points, held_out: Points, *, label: str) -> str:
    """Plot a metric by step: its training values as a line, and its held-out values as dots.

    A long line is reduced to the means of consecutive windows. Values that are not finite are left out.
    `label` describes the chart for screen readers.
    """
    window_size = math.ceil(len(train) / _MAX_LINE_POINTS) or 1
    windows = [train[start : start + window_size] for start in range(0, len(train), window_size)]
    means = [(window[-1][0], sum(y for _, y in window) / len(window)) for window in windows]
    line = [(x, y) for x, y in means if math.isfinite(y)]
    dots = [(x, y) for x, y in held_out if math.isfinite(y)]
    xs, ys = zip(*([*line, *dots] or [(1.0, 0.0)]), strict=True)
    axes = _Axes(860, 280, _choose_ticks(0, max(xs), integers=True), _choose_ticks(min(ys), max(ys)))
    # The first point is repeated, so that a line of one point is still drawn.
    path = " ".join(f"{axes.x(x):.1f},{axes.y(y):.1f}" for x, y in [*line[:1], *line])
    marks = (
        f'<polyline fill="none" stroke="{_BLUE}" stroke-width="2" stroke-linecap="round" points="{path}"/>'
    )
    marks += "".join(
        f'<circle cx="{axes.x(x):.1f}" cy="{axes.y(y):.1f}" r="4.5" fill="{_ORANGE}"/>' for x, y in dots
    )
    return axes.render(marks, "step", label)


def plot_histogram(counts: NDArray[Any], *, label: str) -> str:
    """Plot a histogram of lengths, where `counts[n]` is the number of samples that have n tokens."""
    bin_width = math.ceil(len(counts) / _MAX_BINS)
    bins = np.add.reduceat(counts, np.arange(0, len(counts), bin_width)).tolist()
    x_ticks = _choose_ticks(0, bin_width * len(bins), integers=True)
    axes = _Axes(420, 190, x_ticks, _choose_ticks(0, max(bins), integers=True))
    bar_width = max(axes.x(bin_width) - axes.x(0) - 1, 1)
    marks = ""
    for number, count in enumerate(bins):
        height = max(axes.y(0) - axes.y(count), 1.5) if count else 0  # even a single outlier must show
        corner = f'x="{axes.x(number * bin_width):.1f}" y="{axes.y(0) - height:.1f}"'
        marks += f'<rect {corner} width="{bar_width:.1f}" height="{height:.1f}" fill="{_BLUE}"/>'
    return axes.render(marks, "tokens", label)


class _Axes:
    """The coordinate system of a chart. Each axis runs from its first tick to its last."""

    def __init__(self, width: int, height: int, x_ticks: list[float], y_ticks: list[float]) -> None:
        self._width, self._height = width, height
        self._x_ticks, self._y_ticks = x_ticks, y_ticks

    def x(self, value: float) -> float:
        """Convert a value on the x axis to pixels from the left."""
        plot_width = self._width - _MARGIN_LEFT - _MARGIN_RIGHT
        return _MARGIN_LEFT + plot_width * _normalize(value, self._x_ticks)

    def y(self, value: float) -> float:
        """Convert a value on the y axis to pixels from the top."""
        bottom = self._height - _MARGIN_BOTTOM
        return bottom - (bottom - _MARGIN_TOP) * _normalize(value, self._y_ticks)

    def render(self, marks: str, x_label: str, label: str) -> str:
        """Return the `<svg>` element that holds `marks`, with grid lines and tick labels."""
        width, height = self._width, self._height
        grid = "".join(f"M{_MARGIN_LEFT} {self.y(y):.1f}H{width - _MARGIN_RIGHT}" for y in self._y_ticks)
        texts = [(_MARGIN_LEFT - 8.0, self.y(y) + 4, "end", _format_tick(y)) for y in self._y_ticks]
        texts += [(self.x(x), height - _MARGIN_BOTTOM + 17, "middle", _format_tick(x)) for x in self._x_ticks]
        texts.append(((_MARGIN_LEFT + width - _MARGIN_RIGHT) / 2, height - 5, "middle", x_label))
        text_elements = "".join(
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
            for x, y, anchor, text in texts
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
            f'role="img" aria-label="{label}" font-family="sans-serif" font-size="12" fill="#7a8290">'
            f'<path d="{grid}" stroke="#7a8290" stroke-opacity=".25"/>{marks}{text_elements}</svg>'
        )


def _normalize(value: float, ticks: list[float]) -> float:
    """Scale a value so that the first tick is 0 and the last is 1."""
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _choose_ticks(low: float, high: float, *, integers: bool = False) -> list[float]:
    """Return at least two ticks that span the range, spaced by 1, 2 or 5 times a power of ten."""
    min_spacing = max((high - low) / 5, 1.0 if integers else abs(high) * 1e-4 or 1e-4)
    power = 10.0 ** math.floor(math.log10(min_spacing))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_spacing)
    first = math.floor(low / spacing)
    last = max(math.ceil(high / spacing), first + 1)
    return [spacing * multiple for multiple in range(first, last + 1)]


def _format_tick(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.5g}"
