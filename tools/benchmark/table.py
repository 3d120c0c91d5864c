"""The libraries' figures as a table."""

from benchmark.rows import MPIS, ROWS, Training

Figures = dict[str, dict[str, float]]  # by library, then row


def fastest_mpi(figures: Figures, key: str) -> str:
    names = [name for name in MPIS.values() if key in figures.get(name, {})]
    return min(names, key=lambda name: figures[name][key])


def print_table(figures: Figures, libraries: list[str], keys: list[str]) -> None:
    lines = [["Work", *libraries]]
    lines += [[ROWS[key].title, *(_cell(figures, one, key) for one in libraries)] for key in keys]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def _cell(figures: Figures, library: str, key: str) -> str:
    if library not in ("Roundel", *ROWS[key].peers):
        return ""
    figure = figures.get(library, {}).get(key)
    if figure is None:
        return "absent"
    if isinstance(ROWS[key], Training):
        return f"{figure:.2f}"
    text = time_text(figure)
    if library == "Roundel":
        return text
    ratio = figure / figures["Roundel"][key]
    # A second decimal shows who won a close row, and by how much a peer did.
    text += f" ({ratio:.{2 if ratio < 1.05 else 1}f}x)"
    return f"{text}, {fastest_mpi(figures, key)}" if library == "MPI" else text


def size_text(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB')[power]}"


def time_text(seconds: float) -> str:
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e6:.{1 if seconds >= 1e-6 else 2}f} us"
