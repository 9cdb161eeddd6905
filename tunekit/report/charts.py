"""Lays out line charts, which the page draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 480, 230
LEFT, RIGHT, TOP, BOTTOM = 58, 466, 10, 200  # of the plotting area
_MOST_POINTS = 400

Point = tuple[float, float]


@dataclass
class Line:
    label: str
    points: list[Point]
    colour: int
    dotted: bool = False  # marks each measurement


@dataclass
class Chart:
    title: str
    lines: list[Line]  # in pixels
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(title: str, lines: Sequence[Line]) -> Chart | None:
    lines = [Line(each.label, _thinned(each.points), each.colour, each.dotted) for each in lines if each.points]
    if not lines:
        return None
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(xs), least_step=1), _ticks(min(0, *ys), max(ys))
    x_end = max(*xs, 1)

    def x_pixel(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / x_end, 1)

    def y_pixel(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    for line in lines:
        line.points = [(x_pixel(x), y_pixel(y)) for x, y in line.points]
    x_labels = [(x_pixel(x), f"{x:,.0f}") for x in x_ticks if x <= x_end]
    return Chart(title, lines, x_labels, [(y_pixel(y), f"{y:,.6g}") for y in y_ticks])


def _thinned(points: list[Point]) -> list[Point]:
    """A long run is averaged in even groups, which keeps the file small."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round values that span the range."""
    rough = max((high - low) / 5, least_step) or 0.2
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
