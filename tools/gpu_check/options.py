"""The flags of a bundle's `run`."""

import argparse
import math
from pathlib import Path

from gpu_check import plan

_MINUTES = 8


def parse() -> argparse.Namespace:
    """Its `checks` are those to run. It answers --list itself, and then exits."""
    parser = _parser()
    options = parser.parse_args()
    titles = {"load": "The binaries load, a job starts, and there is a GPU (it always runs)"}
    titles |= {check.name: check.title for check in plan.CHECKS}
    if options.list:
        print(*(f"{name:18}{title}" for name, title in titles.items()), sep="\n")
        parser.exit()
    for name in options.only or ():
        if name not in titles:
            parser.error(f"there is no check {name!r}; there are {', '.join(titles)}")
    if not 0 < options.minutes < math.inf:
        parser.error("--minutes must be a number above 0")
    options.checks = [check for check in plan.CHECKS if check.name in (options.only or titles)]
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "run",
        allow_abbrev=False,
        description="Check and time Roundel on this host's GPUs, most important checks first.",
        epilog="PYTHON names the Python to use, which is python3 by default. The status is 0 if "
        "every check that applies to this host has passed.",
    )
    parser.add_argument("--list", action="store_true", help="list the checks, and run none")
    parser.add_argument(
        "--only",
        metavar="NAME",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        help="run this check alone; repeat it, or put commas between names, for several",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run on a simulated GPU, or on one for each of CUDA_VISIBLE_DEVICES, and time nothing",
    )
    parser.add_argument(
        "--out", metavar="FOLDER", type=Path, help="write log.txt and summary.json there"
    )
    parser.add_argument(
        "--minutes",
        metavar="N",
        type=float,
        default=_MINUTES,
        help=f"end within this time, leaving out the checks that do not fit ({_MINUTES})",
    )
    return parser
