"""The flags of a bundle's `run`."""

import argparse
import math
from pathlib import Path

from gpu_check import plan

_MINUTES = 8


def parse() -> argparse.Namespace:
    """Parse the flags, and add the chosen `checks`. For --list, print the checks and exit."""
    parser = _parser()
    options = parser.parse_args()
    titles = {"load": "The binaries load, a job starts, and there is a GPU (it always runs)"}
    titles |= {check.name: check.title for check in plan.CHECKS}
    if options.list:
        print(*(f"{name:18}{title}" for name, title in titles.items()), sep="\n")
        parser.exit()
    for name in options.only or ():
        if name not in titles:
            parser.error(f"there is no check {name!r}; the checks are {', '.join(titles)}")
    if not 0 < options.minutes < math.inf:
        parser.error("--minutes must be a number above 0")
    options.checks = [check for check in plan.CHECKS if check.name in (options.only or titles)]
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "run",
        allow_abbrev=False,
        description="Check and time Roundel on this host's GPUs, most important checks first.",
        epilog="The environment variable PYTHON names the interpreter to use, which must have "
        "PyTorch (default: python3). The exit status is 0 if every check that applies to "
        "this host has passed.",
    )
    parser.add_argument("--list", action="store_true", help="list the checks, and run none")
    parser.add_argument(
        "--only",
        metavar="NAME",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        help="run only this check; for several, repeat the flag or separate the names with commas",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run the checks on a simulated GPU, and time nothing; CUDA_VISIBLE_DEVICES=0,1 "
        "simulates two",
    )
    parser.add_argument(
        "--out", metavar="FOLDER", type=Path, help="write log.txt and summary.json into this folder"
    )
    parser.add_argument(
        "--minutes",
        metavar="N",
        type=float,
        default=_MINUTES,
        help=f"stop after this many minutes, and skip the remaining checks (default: {_MINUTES})",
    )
    return parser
