"""Measure Roundel and its peers in one run, check their sums, and print the ratios."""

import argparse
import json
import sys
from pathlib import Path

from benchmark import peers
from benchmark.launcher import compare_with_mpirun
from benchmark.paired import compare_in_pairs
from benchmark.rows import ROWS, Training
from benchmark.sweep import TRIALS, compare_with_xargs

LIBRARIES = ["Roundel", "Horovod", "Gloo", "MPI"]
LAUNCH, WATCHDOG, DDP, REPORT, SWEEP = "launch", "watchdog", "ddp", "report", "sweep"
FRAMEWORKS = {"tensorflow": "tensorflow", "jax": "jax", "keras-torch": "torch"}  # Keras's back ends
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "NPROC": "1",  # XLA's
}

Figures = dict[str, dict[str, float]]  # by library, then row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    rows = [*ROWS, LAUNCH, WATCHDOG, DDP, REPORT, SWEEP, *FRAMEWORKS]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES[1:], default=LIBRARIES[1:])
    parser.add_argument("-np", dest="ranks", type=int, default=2, help="ranks (2)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each library (3)")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each row of a run (0.4)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument(
        "--horovod",
        type=Path,
        metavar="DIR",
        default=peers.DEFAULT_HOROVOD,
        help="a conda environment that has Horovod",
    )
    parser.add_argument("--install-horovod", action="store_true", help="create that environment")
    args = parser.parse_args()
    if args.ranks < 2 or args.repeats < 1 or not args.seconds > 0:
        parser.error("-np must be 2 or more, and --repeats and --seconds above 0")
    return args


def measure(contenders: list[peers.Contender], args: argparse.Namespace) -> Figures:
    """The best median of the repeats. The libraries take turns, so they share the noise."""
    figures: Figures = {contender.library: {} for contender in contenders}
    for repeat in range(args.repeats):
        for contender in contenders:
            print(f"run {repeat + 1} of {args.repeats}: {contender.library}", file=sys.stderr)
            best = figures[contender.library]
            for key, figure in contender.run(args.rows, args.ranks, args.seconds).items():
                better = max if isinstance(ROWS[key], Training) else min
                best[key] = better(figure, best.get(key, figure))
    return figures


def cell(figures: Figures, library: str, key: str) -> str:
    if library not in figures:
        return "absent"
    figure = figures[library].get(key)
    if figure is None:
        return "n/a"
    if isinstance(ROWS[key], Training):
        return f"{figure:.2f}"
    text = f"{figure * 1e3:.1f} ms" if figure >= 1e-3 else f"{figure * 1e6:.1f} us"
    return text if library == "Roundel" else f"{text} ({figure / figures['Roundel'][key]:.1f}x)"


def print_table(figures: Figures, libraries: list[str], keys: list[str]) -> None:
    lines = [["Work", *libraries]]
    lines += [[ROWS[key].title, *(cell(figures, one, key) for one in libraries)] for key in keys]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def report_libraries(args: argparse.Namespace) -> Figures:
    if args.install_horovod and not args.horovod.exists():
        peers.install_horovod(args.horovod)
    libraries = [library for library in LIBRARIES if library in ("Roundel", *args.peers)]
    found = {library: peers.find(library, args.horovod.resolve()) for library in libraries}
    figures = measure([c for ways in found.values() if isinstance(ways, list) for c in ways], args)

    print_table(figures, libraries, args.rows)
    print(f"\n{args.ranks} ranks. (Nx) is the peer's time over Roundel's. Every sum was checked.")
    for library, reason in found.items():
        if isinstance(reason, str):
            print(f"{library} is absent: {reason}.")
    return figures


def report_framework(backend: str, ranks: int, pairs: int) -> dict[str, float]:
    variables = {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "2", **ONE_THREAD}
    ratios = compare_in_pairs("frameworks", ranks, pairs, CUDA_VISIBLE_DEVICES="", **variables)
    for title, (ratio, error) in ratios.items():
        print(f"{title}: {ratio:.2f} (± {error:.2f})")
    return {title: ratio for title, (ratio, _) in ratios.items()}


def main() -> None:
    args = parse_arguments()
    wanted, args.rows = args.rows, [key for key in args.rows if key in ROWS]
    pairs = max(int(30 * args.repeats * args.seconds), 2)
    figures = report_libraries(args) if args.rows else {}
    if LAUNCH in wanted:
        times = compare_with_mpirun(args.ranks, launches=15 * args.repeats)
        ours, theirs = times["Roundel"], times["MPI"]
        print(
            f"An empty job of {args.ranks} ranks: mpirun {theirs * 1e3:.0f} ms, roundel run "
            f"{ours * 1e3:.0f} ms ({ours / theirs:.2f}x, {(ours - theirs) * 1e3:+.0f} ms)."
        )
        for library, seconds in times.items():
            figures.setdefault(library, {})[LAUNCH] = seconds
    if WATCHDOG in wanted:
        for title, (ratio, error) in compare_in_pairs(WATCHDOG, args.ranks, pairs).items():
            print(f"The watchdog adds {ratio - 1:+.1%} (± {error:.1%}) to allreduces of {title}.")
            figures.setdefault("Roundel", {})[f"{WATCHDOG} {title}"] = ratio
    if DDP in wanted:
        for key, (ratio, error) in compare_in_pairs(DDP, args.ranks, pairs).items():
            print(f"DDP's step for the {key} is {ratio:.2f}x (± {error:.2f}) as fast as on Gloo.")
            figures.setdefault("Roundel", {})[f"{DDP} {key}"] = ratio
    if REPORT in wanted:
        for title, (ratio, error) in compare_in_pairs(REPORT, args.ranks, pairs).items():
            print(f"The {title} adds {ratio - 1:+.1%} (± {error:.1%}) to the MLP's step.")
            figures.setdefault("Roundel", {})[title] = ratio
    if SWEEP in wanted:
        for runner, busy in compare_with_xargs(args.ranks, args.seconds / 4, args.repeats).items():
            print(f"{runner} keeps {args.ranks} slots {busy:.1%} busy with {TRIALS} trials.")
            figures.setdefault(runner, {})[SWEEP] = busy
    for row, backend in FRAMEWORKS.items():
        if row in wanted:
            figures.setdefault("Roundel", {}).update(report_framework(backend, args.ranks, pairs))
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")


main()
