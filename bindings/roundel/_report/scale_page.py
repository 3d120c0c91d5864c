"""The report of `roundel scale`."""

import itertools
import shlex
from dataclasses import asdict
from typing import Any

from roundel._report.page import Page, RenderedReport
from roundel._report.plots import COLOURS, Line, draw_lines
from roundel._report.scaling import Point, Scaling, compare
from roundel._report.words import counted, duration, figure


def make(data: dict[str, Any]) -> RenderedReport:
    scaling = compare(data["settings"])
    title, evidence, advice = _verdict(scaling)
    page = Page(f"Roundel: {title}")
    page.card(title, evidence, advice, scaling.recommended is not None)
    page.note(shlex.join(data["command"]))
    if scaling.recommended is not None:
        _show_plots(page, scaling)
    headings, *rows = table = _table(scaling)
    page.heading("Settings")
    page.table(headings, rows)

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    text = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in table]
    results = {
        "unit": scaling.unit,
        "points": [asdict(point) for point in scaling.points],
        "recommended": scaling.recommended and asdict(scaling.recommended),
    }
    return RenderedReport(page, results, [f"{title}. {evidence}", advice], text)


def _described(point: Point, without: str | None = None) -> str:
    values = [f"{name}={value}" for name, value in point.parameters.items() if name != without]
    return ", ".join([counted(point.ranks, "rank"), *values])


def _verdict(scaling: Scaling) -> tuple[str, str, str]:
    chosen, fastest = scaling.recommended, scaling.fastest
    if chosen is None or fastest is None:
        return (
            "Nothing was measured",
            "No setting got past its warm-up.",
            "Read each setting's log, which the table names, to see why.",
        )
    evidence = f"It does {figure(chosen.throughput or 0)} {scaling.unit}"
    fewest = min(point.ranks for point in scaling.points)
    evidence += f", at {chosen.efficiency:.0%} efficiency." if chosen.ranks > fewest else "."
    if chosen.ranks > fewest and len({point.cpus for point in scaling.points if point.cpus}) == 1:
        evidence += " The ranks share the same CPUs, so adding ranks uses no more hardware."
    if fastest is not chosen:
        gain = (fastest.throughput or 0) / (chosen.throughput or 1) - 1
        evidence += f" The fastest setting ({_described(fastest)}) gains only {gain:.0%}"
        has_more_ranks = fastest.ranks > chosen.ranks
        evidence += f", at {fastest.efficiency:.0%} efficiency." if has_more_ranks else "."
    advice = "This measures only speed. A larger total batch may need a different learning rate."
    if chosen.ranks < max((point.ranks for point in scaling.points if point.throughput), default=0):
        advice += " Use `roundel sweep` to run other experiments on the remaining GPUs or CPUs."
    return f"Use {_described(chosen)}", f"{evidence} {scaling.assumption}".strip(), advice


def _table(scaling: Scaling) -> list[list[str]]:
    def cells(point: Point) -> list[str]:
        if point.throughput is None or point.step_seconds is None:
            return ["", "", "", f"{point.outcome} ({point.log})"]
        note = point.verdict + ", recommended" * (point is scaling.recommended)
        speed = duration(point.step_seconds), figure(point.throughput), f"{point.efficiency:.0%}"
        return [*speed, note]

    names = list(scaling.points[0].parameters) if scaling.points else []
    rows = [
        [str(point.ranks), *point.parameters.values(), *cells(point)] for point in scaling.points
    ]
    return [["ranks", *names, "step", scaling.unit, "efficiency", "verdict"], *rows]


def _show_plots(page: Page, scaling: Scaling) -> None:
    """Plot speed against the batch size or another varied parameter, or else against the ranks."""
    points = scaling.points
    axis = scaling.batch_name or next(iter(points[0].parameters), None)

    def label_of(point: Point) -> str:
        return str(point.ranks) if axis is None else point.parameters[axis]

    labels = list(dict.fromkeys(map(label_of, points)))
    by_line: dict[str, list[Point]] = {}
    for point in points:
        name = "measured" if axis is None else _described(point, axis)
        by_line.setdefault(name, []).append(point)
    colours = dict(zip(by_line, itertools.cycle(COLOURS)))
    page.heading("Speed")
    if axis is not None:
        page.legend(colours)
    plots = page.plots()
    for title, field, factor, top in (
        (f"Throughput, {scaling.unit}", "throughput", 1, 0),
        ("Efficiency against the fewest ranks, %", "efficiency", 100, 100),
    ):
        lines = [
            Line(
                name,
                colours[name],
                [
                    (labels.index(label_of(p)), factor * getattr(p, field))
                    for p in its_points
                    if p.throughput
                ],
                [(labels.index(label_of(p)), p.outcome) for p in its_points if not p.throughput],
            )
            for name, its_points in by_line.items()
        ]
        draw_lines(plots, title, axis or "ranks", lines, labels, top)
