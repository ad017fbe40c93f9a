"""Draws charts as SVG. Nothing here is escaped, so a chart must never hold a user's text."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Points = Sequence[tuple[float, float]]

FULL_WIDTH = 860
HALF_WIDTH = 420

_MARGIN_LEFT = 58
_MARGIN_RIGHT = 24
_MARGIN_TOP = 12
_MARGIN_BOTTOM = 40
_MAX_LINE_POINTS = 300
_MAX_BINS = 32
_BLUE = "#2563c9"
_ORANGE = "#d9730d"
_GREEN = "#1f9d55"
_RED = "#d6452b"
_GREY = "#7a8290"


class NightMark(NamedTuple):
    """The scores of one night's new and current model, and what became of the new one."""

    night: int
    new: float | None
    current: float | None
    outcome: str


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
    axes = _Axes(FULL_WIDTH, 280, _choose_ticks(0, max(xs), integers=True), _choose_ticks(min(ys), max(ys)))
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
    axes = _Axes(HALF_WIDTH, 190, x_ticks, _choose_ticks(0, max(bins), integers=True))
    bar_width = max(axes.x(bin_width) - axes.x(0) - 1, 1)
    marks = ""
    for number, count in enumerate(bins):
        height = max(axes.y(0) - axes.y(count), 1.5) if count else 0  # even a single outlier must show
        corner = f'x="{axes.x(number * bin_width):.1f}" y="{axes.y(0) - height:.1f}"'
        marks += f'<rect {corner} width="{bar_width:.1f}" height="{height:.1f}" fill="{_BLUE}"/>'
    return axes.render(marks, "tokens", label)


def plot_nights(
    spans: Sequence[Sequence[NightMark]], nights: Sequence[int], *, width: int, label: str
) -> str:
    """Plot a score by night: a mark for each new model, and a line for the current one, broken between spans.

    The scale fits the models that were promoted, so that one ruined model does not flatten the rest.
    """
    marks = [mark for span in spans for mark in span]
    scores = [score for mark in marks for score in (mark.new, mark.current) if score is not None] or [0.0]
    shipped = [mark.new for mark in marks if mark.outcome == "promoted"] + [mark.current for mark in marks]
    core = [score for score in shipped if score is not None] or scores
    reach = max(max(core) - min(core), 0.2 * max(map(abs, core)))
    shown = [score for score in scores if min(core) - reach <= score <= max(core) + reach]
    y_ticks = _choose_ticks(min(shown), max(shown))
    axes = _night_axes(width, 250 if width == FULL_WIDTH else 190, nights, y_ticks)

    svg = ""
    for number, span in enumerate(spans):
        if number:
            border = f"M{axes.x(span[0].night - 0.5):.1f} {_MARGIN_TOP}V{axes.y(y_ticks[0]):.1f}"
            svg += f'<path d="{border}" stroke="{_GREY}" stroke-dasharray="4 4"/>'
        steps = [(mark.night + dx, mark.current) for mark in span for dx in (-0.5, 0.5)]
        line = " ".join(f"{axes.x(x):.1f},{axes.y(y):.1f}" for x, y in steps if y is not None)
        svg += f'<polyline fill="none" stroke="{_BLUE}" stroke-width="2" points="{line}"/>'
    radius = min(5.0, max(2.0, (axes.x(1) - axes.x(0)) / 2))
    svg += "".join(_draw_mark(axes, mark, y_ticks, radius) for mark in marks)
    return axes.render(svg, "night", label)


def plot_stacks(stacks: Mapping[int, tuple[int, int, int]], *, label: str) -> str:
    """Plot the records that were kept, held out and dropped, as a stacked bar for each night."""
    y_ticks = _choose_ticks(0, max(map(sum, stacks.values())), integers=True)
    axes = _night_axes(HALF_WIDTH, 190, list(stacks), y_ticks)
    marks = ""
    for night, counts in stacks.items():
        left, right = axes.x(night - 0.4), axes.x(night + 0.4)
        for count, total, color in zip(counts, accumulate(counts), (_BLUE, _ORANGE, _RED), strict=True):
            outline = f"M{left:.1f} {axes.y(total - count):.1f}V{axes.y(total):.1f}H{right:.1f}"
            marks += f'<path d="{outline}V{axes.y(total - count):.1f}Z" fill="{color}"/>'
    return axes.render(marks, "night", label)


def _night_axes(width: int, height: int, nights: Sequence[int], y_ticks: list[float]) -> "_Axes":
    stride = math.ceil(len(nights) / 12)
    x_ticks = [float(night) for night in nights if night % stride == 0]
    return _Axes(width, height, x_ticks, y_ticks, x_range=(nights[0] - 0.5, nights[-1] + 0.5))


def _draw_mark(axes: "_Axes", mark: NightMark, y_ticks: list[float], radius: float) -> str:
    """Draw a new model's score. Its outcome sets the shape as well as the colour."""
    if mark.new is None:
        return ""
    x, y = axes.x(mark.night), axes.y(min(max(mark.new, y_ticks[0]), y_ticks[-1]))
    color = {"promoted": _GREEN, "refused": _RED}.get(mark.outcome, _GREY)
    if not y_ticks[0] <= mark.new <= y_ticks[-1]:
        inward = 1 if mark.new > y_ticks[-1] else -1
        shape = f'<path d="M{x:.1f} {y - 4 * inward:.1f}l6 {10 * inward}h-12Z" fill="{color}"/>'
        shape += f'<text x="{x:.1f}" y="{y + 4 + 15 * inward:.1f}" text-anchor="middle">{mark.new:.3g}</text>'
    elif mark.outcome == "refused":
        corner = f'x="{x - radius:.1f}" y="{y - radius:.1f}"'
        shape = f'<rect {corner} width="{2 * radius:.1f}" height="{2 * radius:.1f}" fill="{color}"/>'
    else:
        fill = color if mark.outcome == "promoted" else "none"
        paint = f'fill="{fill}" stroke="{color}" stroke-width="2"'
        shape = f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius - 1:.1f}" {paint}/>'
    return f"<g><title>Night {mark.night}: {mark.new:.5g}</title>{shape}</g>"


class _Axes:
    """The coordinate system of a chart. By default each axis runs from its first tick to its last."""

    def __init__(
        self,
        width: int,
        height: int,
        x_ticks: list[float],
        y_ticks: list[float],
        x_range: Sequence[float] = (),
    ) -> None:
        self._width, self._height = width, height
        self._x_ticks, self._y_ticks = x_ticks, y_ticks
        self._x_range = x_range or x_ticks

    def x(self, value: float) -> float:
        """Convert a value on the x axis to pixels from the left."""
        plot_width = self._width - _MARGIN_LEFT - _MARGIN_RIGHT
        return _MARGIN_LEFT + plot_width * _normalize(value, self._x_range)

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


def _normalize(value: float, ticks: Sequence[float]) -> float:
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
