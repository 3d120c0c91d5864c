"""The libraries' figures as a table, and against the project's targets."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmark.rows import FEW_IN_FLIGHT, MANY_IN_FLIGHT, OTHER_CALLS, ROWS, Training

Figures = dict[str, dict[str, float]]  # by library, then row


class Target(NamedTuple):
    key: str
    peer: str | None  # None for a step's efficiency
    least: float  # for the peer's time over Roundel's


TARGETS = [
    *(Target(key, peer, 50) for key in ("4B", "4KiB") for peer in ("Horovod", "Gloo")),
    Target("256KiB", "MPI", 2),
    Target("4MiB", "MPI", 2),
    Target("64MiB", "MPI", 4.5),
    Target("fp16", "Gloo", 12),
    Target("bf16", "Gloo", 12),
    Target("resnet", "Horovod", 7),
    Target("resnet", "Floor", 0.5),
    *(Target(key, "MPI", 1) for key in ROWS if key.startswith(OTHER_CALLS)),
    Target("mlp", None, 0.92),
    Target("transformer", None, 0.94),
    Target("sharded", None, 1),
]
MOST_GROWTH = 12  # of the time, from few tensors in flight to many


def print_table(figures: Figures, libraries: list[str], keys: list[str]) -> None:
    lines = [["Work", *libraries]]
    lines += [[ROWS[key].title, *(_cell(figures, one, key) for one in libraries)] for key in keys]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def _cell(figures: Figures, library: str, key: str) -> str:
    if library not in figures:
        return "absent"
    figure = figures[library].get(key)
    if figure is None:
        return ""
    if isinstance(ROWS[key], Training):
        return f"{figure:.2f}"
    text = f"{figure * 1e3:.1f} ms" if figure >= 1e-3 else f"{figure * 1e6:.1f} us"
    if library == "Roundel":
        return text
    ratio = figure / figures["Roundel"][key]
    return f"{text} ({ratio:.{2 if round(ratio, 1) == 1 else 1}f}x)"  # so that it shows who won


def verdicts(figures: Figures) -> Iterator[tuple[bool, str]]:
    """For each target that was measured: whether it is met, and its figure in words."""
    ours = figures["Roundel"]
    for key, peer, least in TARGETS:
        if key not in figures.get(peer or "Roundel", {}):
            continue
        figure = figures[peer][key] / ours[key] if peer else ours[key]
        against = f"x {peer}" if peer else ""
        yield figure >= least, f"{ROWS[key].title}: {figure:.3g}{against} (at least {least})"
    if FEW_IN_FLIGHT in ours and MANY_IN_FLIGHT in ours:
        growth = ours[MANY_IN_FLIGHT] / ours[FEW_IN_FLIGHT]
        words = f"Ten times the tensors in flight: {growth:.3g}x the time (at most {MOST_GROWTH})"
        yield growth <= MOST_GROWTH, words
