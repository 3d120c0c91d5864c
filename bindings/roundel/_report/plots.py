"""Bars and lines, as SVG. A plotting library would be a larger install than Roundel itself."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from roundel._report.page import add
from roundel._report.words import figure, printable

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c", "#b8a800"

_WIDTH, _HEIGHT = 490, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 22, 10, 38
_LONGEST_LABEL = 24  # in letters of one width, so that any name fits


@dataclass
class Line:
    """One labelled line of a plot."""

    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    crosses: Sequence[tuple[float, str]] = ()  # on the axis, each with its meaning


def ticks_up_to(top: float) -> list[float]:
    """Round numbers from 0, the last of which is at least `top`."""
    top = top or 1
    unit = 10.0 ** math.floor(math.log10(top / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= top)
    return [spacing * index for index in range(math.ceil(top / spacing - 1e-9) + 1)]


def draw_bars(
    parent: Element, bars: dict[str, list[float]], colours: dict[str, str], unit: str
) -> None:
    """Draw stacked horizontal bars, each with a segment for each colour."""
    left, width, pitch = 190, 780, 26 if len(bars) <= 16 else 15
    bottom = pitch * len(bars)
    svg = add(add(parent, "figure"), "svg", viewBox=f"0 0 1000 {bottom + 22}", role="img")
    ticks = ticks_up_to(max(map(sum, bars.values())))
    for tick in ticks:
        x = left + width * tick / ticks[-1]
        add(svg, "line", x1=x, x2=x, y1=0, y2=bottom)
        add(svg, "text", f"{figure(tick)} {unit}", x=x, y=bottom + 16, text_anchor="middle")
    for row, (name, values) in enumerate(bars.items()):
        label = printable(name)
        if len(label) > _LONGEST_LABEL:
            label = label[: _LONGEST_LABEL - 1] + "…"
        add(svg, "text", label, x=left - 8, y=pitch * (row + 0.5) + 4, class_="name")
        x = left
        for (part, colour), value in zip(colours.items(), values, strict=True):
            length = width * value / ticks[-1]
            bar = add(
                svg, "rect", x=x, y=pitch * row + 2, width=length, height=pitch - 4, fill=colour
            )
            add(bar, "title", f"{name}, {part.lower()}: {figure(value)} {unit}")
            x += length


class Plot:
    """A plot whose axes start at 0. If `labels` are given, x is an index into them."""

    def __init__(
        self,
        parent: Element,
        title: str,
        x_title: str,
        top: tuple[float, float],
        labels: Sequence[str] = (),
    ) -> None:
        figure_ = add(parent, "figure")
        add(figure_, "figcaption", title)
        self._svg = add(figure_, "svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
        ys = ticks_up_to(top[1])
        xs = {tick: figure(tick) for tick in ticks_up_to(top[0]) if tick <= top[0]}
        self._x_range = (-0.4, len(labels) - 0.6) if labels else (0, top[0] or 1)
        self._y_top = ys[-1]
        for tick in ys:
            y = self._y(tick)
            add(self._svg, "line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y)
            add(self._svg, "text", figure(tick), x=_LEFT - 6, y=y + 4, text_anchor="end")
        for tick, label in enumerate(labels) if labels else xs.items():
            add(
                self._svg, "text", label[:12], x=self._x(tick), y=_HEIGHT - 22, text_anchor="middle"
            )
        add(self._svg, "text", x_title, x=(_LEFT + _WIDTH) / 2, y=_HEIGHT - 5, text_anchor="middle")

    def _x(self, value: float) -> float:
        low, high = self._x_range
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (value - low) / (high - low)

    def _y(self, value: float) -> float:
        return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (1 - value / self._y_top)

    def _path(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self._x(x):.1f},{self._y(y):.1f}" for x, y in points)

    def line(self, line: Line, lift: int = 0) -> None:
        """Draw a line. `lift` raises its crosses clear of those of other lines."""
        path = self._path(line.points)
        drawn = add(
            self._svg, "polyline", points=path, fill="none", stroke=line.colour, stroke_width=2
        )
        add(drawn, "title", line.name)
        for x, y in line.points if len(line.points) <= 16 else ():
            dot = add(self._svg, "circle", cx=self._x(x), cy=self._y(y), r=3.5, fill=line.colour)
            add(dot, "title", f"{line.name}: {figure(y)}")
        for x, meaning in line.crosses:
            where = {"x": self._x(x), "y": self._y(0) - 4 - 13 * lift, "text_anchor": "middle"}
            add(self._svg, "text", f"✕ {meaning}", style=f"fill: {line.colour}", **where)

    def stack(self, edges: Sequence[float], layers: dict[str, list[float]]) -> None:
        """Draw stacked areas: a layer for each colour, with a value between each two edges."""
        floor = [(x, 0.0) for pair in itertools.pairwise(edges) for x in pair]
        for colour, values in layers.items():
            roof = [(x, y + values[at // 2]) for at, (x, y) in enumerate(floor)]
            add(self._svg, "polygon", points=self._path(roof + floor[::-1]), fill=colour)
            floor = roof


def draw_lines(
    parent: Element,
    title: str,
    x_title: str,
    lines: Sequence[Line],
    labels: Sequence[str] = (),
    least_top: float = 0,
) -> None:
    points = [(0.0, least_top), *(point for line in lines for point in line.points)]
    top = max(x for x, _ in points), max(y for _, y in points)
    plot = Plot(parent, title, x_title, top, labels)
    for at, line in enumerate(lines):
        plot.line(line, lift=sum(bool(earlier.crosses) for earlier in lines[:at]))
