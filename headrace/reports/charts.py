"""Charts, as SVG. They hold numbers and fixed labels only, never a user's text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Points = Sequence[tuple[float, float]]

_LEFT, _RIGHT, _TOP, _BELOW = 58, 24, 12, 40
_POINTS, _BINS = 300, 32
_BLUE, _ORANGE = "#2563c9", "#d9730d"


def curves(line: Points, dots: Points, *, label: str) -> str:
    """By step: training as a line, and held-out data as dots. A long line is drawn by its means."""
    size = -(-len(line) // _POINTS) or 1
    stretches = [line[start : start + size] for start in range(0, len(line), size)]
    line = [(each[-1][0], sum(y for _, y in each) / len(each)) for each in stretches]
    line, dots = ([(x, y) for x, y in each if math.isfinite(y)] for each in (line, dots))
    xs, ys = zip(*([*line, *dots] or [(1.0, 0.0)]), strict=True)
    frame = _Frame(860, 280, _ticks(0, max(xs), whole=True), _ticks(min(ys), max(ys)))
    path = " ".join(f"{frame.x(x):.1f},{frame.y(y):.1f}" for x, y in [*line[:1], *line])
    marks = (
        f'<polyline fill="none" stroke="{_BLUE}" stroke-width="2" stroke-linecap="round" points="{path}"/>'
    )
    marks += "".join(
        f'<circle cx="{frame.x(x):.1f}" cy="{frame.y(y):.1f}" r="4.5" fill="{_ORANGE}"/>' for x, y in dots
    )
    return frame.around(marks, "step", label)


def histogram(counts: NDArray[Any], *, label: str) -> str:
    """`counts[n]` is how many have n tokens."""
    width = -(-len(counts) // _BINS)
    bins = np.add.reduceat(counts, np.arange(0, len(counts), width)).tolist()
    frame = _Frame(420, 190, _ticks(0, width * len(bins), whole=True), _ticks(0, max(bins), whole=True))
    size, marks = max(frame.x(width) - frame.x(0) - 1, 1), ""
    for number, count in enumerate(bins):
        height = max(frame.y(0) - frame.y(count), 1.5) if count else 0  # an outlier must show
        place = f'x="{frame.x(number * width):.1f}" y="{frame.y(0) - height:.1f}"'
        marks += f'<rect {place} width="{size:.1f}" height="{height:.1f}" fill="{_BLUE}"/>'
    return frame.around(marks, "tokens", label)


class _Frame:
    def __init__(self, width: int, height: int, xs: list[float], ys: list[float]) -> None:
        self._width, self._height, self._xs, self._ys = width, height, xs, ys

    def x(self, value: float) -> float:
        return _LEFT + (self._width - _LEFT - _RIGHT) * _share(value, self._xs)

    def y(self, value: float) -> float:
        return self._height - _BELOW - (self._height - _BELOW - _TOP) * _share(value, self._ys)

    def around(self, marks: str, x_label: str, label: str) -> str:
        width, height = self._width, self._height
        grid = "".join(f"M{_LEFT} {self.y(y):.1f}H{width - _RIGHT}" for y in self._ys)
        texts = [(_LEFT - 8.0, self.y(y) + 4, "end", _number(y)) for y in self._ys]
        texts += [(self.x(x), height - _BELOW + 17, "middle", _number(x)) for x in self._xs]
        texts.append(((_LEFT + width - _RIGHT) / 2, height - 5, "middle", x_label))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
            f'role="img" aria-label="{label}" font-family="sans-serif" font-size="12" fill="#7a8290">'
            f'<path d="{grid}" stroke="#7a8290" stroke-opacity=".25"/>{marks}'
            + "".join(
                f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{a}">{text}</text>' for x, y, a, text in texts
            )
            + "</svg>"
        )


def _share(value: float, ticks: list[float]) -> float:
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """A few round numbers that span the range."""
    least = max((high - low) / 5, 1.0 if whole else abs(high) * 1e-4 or 1e-4)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.5g}"
