"""A memory plan as two plots: bytes over the step, and the peak against extra work."""

import itertools
from collections.abc import Sequence

from graphsurgeon._base.tables import percent, scaled
from graphsurgeon._show.pictures.picture import Picture
from graphsurgeon._train.memory.plan_report import MemoryReport

Point = tuple[float, float]
_WIDTH, _HEIGHT, _GAP = 3.6, 2.2, 1.1  # In inches.
_COLUMNS = 60  # For each of forward and backward.
_COLOURS = {"plain": "#999999", "planned": "#2171B5", "budget": "#D94801"}


class _Plot:
    """Axes from zero, drawn with nodes at fixed places."""

    def __init__(self, picture: Picture, number: int, top: Point, title: str) -> None:
        self._picture, self._left, self._top = picture, number * (_WIDTH + _GAP), top
        self._names = (f"p{number}_{i}" for i in itertools.count())
        self.line([(0, top[1]), (0, 0), (top[0], 0)], "#333333")
        self.text((top[0] / 2, top[1]), title, (0, 0.25))
        for count in (0, top[1] / 2, top[1]):
            self.text((0, count), scaled(count, "B"), (-0.36, 0))

    def mark(self, point: Point, shift: Point = (0, 0), **style: str) -> str:
        x = self._left + _WIDTH * point[0] / self._top[0] + shift[0]
        y = _HEIGHT * point[1] / self._top[1] + shift[1]
        self._picture.node(name := next(self._names), pos=f"{x:.3f},{y:.3f}!", **style)
        return name

    def text(self, point: Point, text: str, shift: Point, colour: str = "#333333") -> None:
        self.mark(point, shift, label=text, shape="plain", style="", fontsize="10", fontcolor=colour)

    def line(self, points: Sequence[Point], colour: str, style: str = "solid") -> None:
        names = [self.mark(point, shape="point", width="0", height="0", style="invis") for point in points]
        for pair in itertools.pairwise(names):
            self._picture.edge(*pair, color=colour, style=style, dir="none", headclip="false", tailclip="false")


def _envelope(points: list[tuple[float, int]]) -> list[Point]:
    columns = itertools.groupby(points, key=lambda point: int(point[0] * _COLUMNS))
    return [max(column, key=lambda point: point[1]) for _, column in columns]


def memory_plots(report: MemoryReport) -> Picture:
    picture, top = Picture(), max(1, report.plain_bytes)
    picture.attr(layout="neato")
    step = _Plot(picture, 0, (2, top), "Memory over the step")
    for name, points in report.timeline.items():
        step.line(_envelope(points), _COLOURS[name])
    for middle, half in ((0.5, "forward"), (1.5, "backward")):
        step.text((middle, 0), half, (0, -0.15))
    most = max(0.01, *(extra for _, extra in report.curve))
    trade = _Plot(picture, 1, (most, top), "Peak against extra FLOPs")
    trade.line([(extra, peak) for peak, extra in report.curve], _COLOURS["plain"])
    trade.mark(
        (report.extra_flops, report.peak_bytes),
        shape="point",
        width="0.09",
        color=_COLOURS["planned"],
        fillcolor=_COLOURS["planned"],
    )
    for extra in (0, most / 2, most):
        trade.text((extra, 0), percent(extra), (0, -0.15))
    for plot, end in ((step, 2), (trade, most)) if report.budget_bytes <= top else ():
        plot.line([(0, report.budget_bytes), (end, report.budget_bytes)], _COLOURS["budget"], "dashed")
    for i, (name, colour) in enumerate(_COLOURS.items()):
        step.text((1.85, top), name, (0, -0.18 * i), colour)
    return picture
