"""Measure Roundel and its peers in one run, check their sums, and print the ratios."""

import argparse
import json
from pathlib import Path

from benchmark import peers, plot, simulated
from benchmark.comparisons import OTHER_ROWS, merge, report_libraries
from benchmark.rows import MPIS, PEERS, ROWS
from benchmark.targets import print_verdicts

TABLE = "table"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    rows = [*ROWS, *OTHER_ROWS]
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=[TABLE, *rows],
        default=rows,
        metavar="ROW",
        help=f"what to measure (default: all): {' '.join(rows)}. '{TABLE}' stands for all the rows "
        "before 'network'",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        help="what to compare with (default: all); Floor is a lower bound for any library",
    )
    parser.add_argument(
        "--mpis",
        nargs="+",
        choices=list(MPIS),
        default=list(MPIS),
        help="the MPIs to time, of which the fastest is shown as 'MPI' (default: all). MPICH and "
        "Intel MPI are installed into build/bench with pip",
    )
    parser.add_argument(
        "--no-mpi",
        action="store_true",
        help="start Roundel's ranks without MPI, for the rows of the table",
    )
    parser.add_argument(
        "-np",
        dest="ranks",
        metavar="N",
        type=int,
        default=2,
        help="the number of ranks (default: 2)",
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="how many times each library is run (default: 3)"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.4,
        help="how long each row is sampled in each run (default: 0.4)",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the figures to this JSON file"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="also plot the table into this image file, or the 'simulated' row if no row of the "
        "table is chosen",
    )
    parser.add_argument(
        "--simulated-hosts",
        nargs="+",
        type=int,
        choices=list(simulated.FAT_TREES),
        default=list(simulated.FAT_TREES),
        help="the cluster sizes for the 'simulated' row (default: all)",
    )
    parser.add_argument(
        "--horovod",
        type=Path,
        metavar="DIR",
        default=peers.DEFAULT_HOROVOD,
        help="a conda environment that has Horovod (default: build/bench/horovod)",
    )
    parser.add_argument(
        "--install-horovod",
        action="store_true",
        help="create the --horovod environment from conda-forge, if it does not exist",
    )
    parser.add_argument(
        "--library",
        type=Path,
        metavar="DIR",
        help="a folder with the libroundel.so to time from C++ (default: build it from this "
        "checkout)",
    )
    args = parser.parse_args()
    if args.ranks < 2 or args.repeats < 1 or not args.seconds > 0:
        parser.error("-np must be 2 or more, and --repeats and --seconds above 0")
    table = rows[: rows.index("network")] if TABLE in args.rows else []
    args.rows = [row for row in rows if row in args.rows or row in table]
    return args


def main() -> None:
    args = parse_arguments()
    wanted, args.rows = args.rows, [key for key in args.rows if key in ROWS]
    figures = report_libraries(args) if args.rows else {}
    for row, report in OTHER_ROWS.items():
        if row in wanted:
            merge(figures, report(args))
    if args.ranks == 2:
        print_verdicts(figures)
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2) + "\n")
    if args.plot:
        is_simulation = not args.rows and "simulated" in wanted
        (plot.draw_simulation if is_simulation else plot.draw)(figures, args.plot)


main()
