"""The report on one run."""

import itertools
from dataclasses import asdict
from typing import Any

from roundel._report.findings import Finding, diagnose
from roundel._report.page import Page, RenderedReport
from roundel._report.plots import COLOURS, Line, Plot, draw_bars, draw_lines
from roundel._report.run import Rank, Run, Split
from roundel._report.words import counted, duration, figure, size

# By their names in a Split.
_PARTS = {
    "outside": ("Data and other work outside the model", "#e69f00"),
    "model": ("Compute", "#0072b2"),
    "waiting": ("Waiting for other ranks", "#b5bcc6"),
    "communication": ("Communication not hidden by compute", "#cc79a7"),
}
# Each with its title, the factor to that unit, and the least height of its axis.
_GAUGES = {
    "cpu_load": ("Load of the process, in CPUs", 1, 1),
    "cpus_busy": ("Use of the rank's CPUs, %", 100, 100),
    "gpu_busy": ("GPU busy, %", 100, 100),
    "gpu_memory": ("GPU memory, GiB", 2**-30, 0),
    "gpu_celsius": ("GPU temperature, °C", 1, 0),
    "gpu_watts": ("GPU power, W", 1, 0),
}
_MOST_BARS = 32
_MOST_HISTORIES = 4


def make(data: dict[str, Any]) -> RenderedReport:
    run = Run(data)
    verdict, findings = diagnose(run)
    page = Page(f"Roundel: {verdict.title}")
    for finding in findings or [verdict]:
        page.card(finding.title, finding.evidence, finding.advice, finding.kind == "healthy")
    lines = [f"{verdict.title}. {verdict.evidence}", f"What to do: {verdict.advice}"]
    lines += [f"Also: {other.title}. {other.evidence}" for other in findings[1:]]
    if run.ranks:
        lines.insert(0, f"{_outline(run)}: {_shares(run.mean)}")
        _show_steps(page, run, findings)
        _show_gauges(page, run, findings)
        _show_table(page, run)
    summary = {
        "verdict": asdict(verdict),
        "findings": [asdict(finding) for finding in findings],
        "steps": run.steps,
        "summary": [_summary(rank) for rank in run.ranks],
    }
    return RenderedReport(page, summary, lines)


def _outline(run: Run) -> str:
    ranks = counted(run.size, "rank")
    ranks = ranks if len(run.ranks) == run.size else f"{len(run.ranks)} of {ranks}"
    return f"{counted(run.steps, 'step')} of {duration(run.mean.total)} on {ranks}"


def _shares(mean: Split) -> str:
    words = "outside the model", "compute", "waiting", "communication"
    shares = (getattr(mean, part) / mean.total for part in _PARTS)
    return ", ".join(f"{share:.0%} {word}" for share, word in zip(shares, words, strict=True))


def _summary(rank: Rank) -> dict[str, Any]:
    gauges = {gauge: rank.gauge(gauge) for gauge in [*_GAUGES, "cpu_demand"]}
    return {"rank": rank.number, "host": rank.record["host"], "step": asdict(rank.mean), **gauges}


def _most_telling(run: Run, findings: list[Finding], count: int) -> list[Rank]:
    blamed = {finding.ranks[0] for finding in findings if finding.ranks}
    chosen = sorted(run.ranks, key=lambda rank: rank.number not in blamed)[:count]
    return sorted(chosen, key=lambda rank: rank.number)


def _show_steps(page: Page, run: Run, findings: list[Finding]) -> None:
    unit, factor = ("s", 1) if run.mean.total >= 1 else ("ms", 1000)
    colours = dict(_PARTS.values())
    page.heading("Where a step goes")
    warm_up = max(rank.record["warm_up_seconds"] for rank in run.ranks)
    clock = " Times were measured on the GPU." * run.ranks[0].record["is_timed_on_gpu"]
    blind = " Compute includes data loading, which the report cannot separate in this program." * (
        not run.sees_model
    )
    page.note(
        f"The mean of {_outline(run)}, after {duration(warm_up)} of start-up. A step reduces "
        f"{size(run.bytes_per_step)}.{clock}{blind}"
    )
    page.legend(colours)
    bars = {
        rank.name: [factor * getattr(rank.mean, part) for part in _PARTS]
        for rank in _most_telling(run, findings, _MOST_BARS)
    }
    draw_bars(page.body, bars, colours, unit)

    plots, shown = page.plots(), _most_telling(run, findings, _MOST_HISTORIES)
    edges = list(itertools.accumulate((row.steps for row in shown[0].rows), initial=0))
    top = factor * max(row.seconds.total / row.steps for rank in shown for row in rank.rows)
    for rank in shown:
        layers = {
            colour: [factor * getattr(row.seconds, part) / row.steps for row in rank.rows]
            for part, (_, colour) in _PARTS.items()
        }
        Plot(plots, f"A step of {rank.name}, {unit}", "step", (run.steps, top)).stack(edges, layers)


def _show_gauges(page: Page, run: Run, findings: list[Finding]) -> None:
    shown = list(zip(_most_telling(run, findings, len(COLOURS)), COLOURS, strict=False))
    known = [gauge for gauge in _GAUGES if any(rank.series(gauge) for rank, _ in shown)]
    if not known:
        return
    page.heading("Processors")
    if "gpu_busy" in known:
        page.note("A GPU also counts as busy while NCCL waits on it for another rank.")
    page.legend({rank.name: colour for rank, colour in shown})
    plots = page.plots()
    for gauge in known:
        title, factor, top = _GAUGES[gauge]
        lines = [
            Line(rank.name, colour, [(time, factor * value) for time, value in rank.series(gauge)])
            for rank, colour in shown
        ]
        draw_lines(plots, title, "seconds", lines, least_top=top)


def _show_table(page: Page, run: Run) -> None:
    def cells(rank: Rank) -> list[str]:
        means = ((rank.gauge(gauge), _GAUGES[gauge][1]) for gauge in known)
        return [
            ", ".join(filter(None, [rank.name, rank.record["gpu"]])),
            *(figure(round(1000 * seconds, 2)) for seconds in vars(rank.mean).values()),
            *("" if mean is None else figure(round(factor * mean, 2)) for mean, factor in means),
        ]

    known = [gauge for gauge in _GAUGES if any(rank.series(gauge) for rank in run.ranks)]
    phases = "DataLoader", "Other work", "Training", "Evaluation", "Waiting", "Communication"
    page.heading("Means")
    headings = ["", *(f"{phase}, ms" for phase in phases), *(_GAUGES[one][0] for one in known)]
    page.table(headings, map(cells, run.ranks))
