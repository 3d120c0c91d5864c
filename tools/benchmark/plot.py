"""The pictures in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmark import simulated
from benchmark.rows import ROWS, Collective, Training
from benchmark.table import Figures, size_text

BY_SIZE = "4B", "4KiB", "256KiB", "4MiB", "64MiB"
BAR_WIDTH = 0.22
# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = {
    "Roundel": "#0072b2",
    "Horovod": "#e69f00",
    "Gloo": "#009e73",
    "MPI": "#cc79a7",
    "Floor": "#8c8c8c",
}


def draw(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    times, steps = figure.subplots(1, 2, width_ratios=[3, 2])
    trainings = [key for key, row in ROWS.items() if isinstance(row, Training)]
    for library, colour in COLOURS.items():
        own = figures.get(library, {})
        keys = [key for key in BY_SIZE if key in own]
        sizes = [4 * row.sizes[0] for key in keys if isinstance(row := ROWS[key], Collective)]
        if keys:
            times.loglog(sizes, [own[key] * 1e6 for key in keys], "o-", color=colour, label=library)
            times.set_xticks(sizes, keys)
    for index, key in enumerate(trainings):
        measured = {library: own[key] for library, own in figures.items() if key in own}
        for place, (library, efficiency) in enumerate(measured.items()):
            offset = (place - (len(measured) - 1) / 2) * BAR_WIDTH
            bar = steps.bar(index + offset, efficiency, BAR_WIDTH, color=COLOURS[library])
            steps.bar_label(bar, fmt="%.2f", fontsize=7)
    times.set(title="A blocking allreduce (lower is better)", ylabel="microseconds")
    times.minorticks_off()
    times.grid(alpha=0.3)
    times.legend()
    steps.set(title="Step efficiency (higher is better)")
    steps.set_xticks(range(len(trainings)), trainings)
    steps.axhline(1, color="black", linewidth=0.5)
    figure.savefig(path, dpi=90)


def draw_simulation(figures: Figures, path: Path) -> None:
    lines = {
        "Open MPI": (COLOURS["MPI"], "s-"),
        "MPICH": (COLOURS["Horovod"], "^-"),
        simulated.VOTED: (COLOURS["Roundel"], "o-"),
        simulated.DATA: (COLOURS["Roundel"], ":"),
    }
    clusters, ticks = simulated.hosts_in(figures), [4, 1 << 10, 256 << 10, 64 << 20]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle("A simulation: one allreduce on a fat tree, in SimGrid (lower is better)")
    panels = figure.subplots(1, len(clusters), sharey=True, squeeze=False)[0]
    for hosts, panel in zip(clusters, panels, strict=True):
        for name, (colour, style) in lines.items():
            times = [figures[name][simulated.key_for(hosts, n)] * 1e6 for n in simulated.SIZES]
            panel.loglog(simulated.SIZES, times, style, color=colour, label=name, markersize=3)
        panel.set(title=f"{hosts:,} hosts")
        panel.set_xticks(ticks, list(map(size_text, ticks)))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="microseconds")
    panels[0].legend()
    figure.savefig(path, dpi=90)
