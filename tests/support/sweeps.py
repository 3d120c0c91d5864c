"""Running `roundel sweep` in a folder, and reading what it leaves there in `out`."""

import csv

from support import launch


def sweep(folder, *arguments, **variables):
    command = launch.ROUNDEL, "sweep", "--dir", "out", *arguments
    return launch.start(command, variables, cwd=folder)


def results(folder):
    with open(folder / "out/results.csv", newline="") as file:
        return list(csv.DictReader(file))


def logs(folder):
    return [path.read_text() for path in sorted(folder.glob("out/logs/????.log"))]
