"""How each library is found, and which rows each of its programs takes."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmark import mpis
from benchmark.job import BUILD, UNBOUND, Contender
from benchmark.programs import build_from_c, build_from_cpp
from benchmark.rows import MPIS, ROWS, Collective

DEFAULT_HOROVOD = BUILD / "horovod"
WORKER = "-m", "benchmark.worker"


class Absent(NamedTuple):
    library: str
    reason: str


Ways = Iterator[Contender | Absent]


def find(library: str, args: argparse.Namespace) -> Ways:
    """The ways to run a library. Only what the rows in `args` need is installed and built."""
    keys = [key for key in args.rows if library in ("Roundel", *ROWS[key].peers)]
    if not keys:
        return
    if library == "Roundel":
        yield from _roundel(keys, args.library, has_mpi=not args.no_mpi)
    elif library == "Horovod":
        yield from _horovod(keys, args.horovod.resolve())
    elif library == "Gloo":
        yield from _gloo(keys)
    elif library == "MPI":
        yield from _mpi(keys, args.mpis)
    else:
        yield from _floor(keys)


def _collectives(keys: list[str]) -> dict[str, Collective]:
    return {key: row for key in keys if isinstance(row := ROWS[key], Collective)}


def arguments_for_cpp(calls: dict[str, str]) -> list[str]:
    """The arguments of a program in C++, from each row's call. It gets many tensors as one."""
    rows = _collectives(list(calls)).items()
    return [word for key, row in rows for word in (key, calls[key], str(sum(row.sizes)))]


def _roundel(keys: list[str], library: Path | None, has_mpi: bool) -> Ways:
    launcher = Contender.launcher if has_mpi else ("roundel", "run", "--no-mpi")
    calls = {key: row.cpp_call for key, row in _collectives(keys).items() if row.cpp_call}
    if calls:
        yield Contender("Roundel", [build_from_cpp(library)], arguments_for_cpp(calls), launcher)
    if in_python := [key for key in keys if key not in calls]:
        yield Contender("Roundel", [sys.executable, *WORKER, "roundel"], in_python, launcher)


def _horovod(keys: list[str], prefix: Path) -> Ways:
    if not (prefix / "bin" / "horovodrun").exists():
        yield Absent("Horovod", f"there is none in {prefix}; --install-horovod fetches it")
        return
    program = [str(prefix / "bin" / "python"), *WORKER, "horovod"]
    launcher = str(prefix / "bin" / "mpirun"), *UNBOUND
    for cycle in "1", "0.1":
        yield Contender("Horovod", program, keys, launcher, {"HOROVOD_CYCLE_TIME": cycle})


def _gloo(keys: list[str]) -> Ways:
    probe = "import torch.distributed as d; assert d.is_gloo_available()"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode != 0:
        yield Absent("Gloo", "this PyTorch was built without it")
    else:
        yield Contender("Gloo", [sys.executable, *WORKER, "gloo"], keys)


def _mpi(keys: list[str], wanted: list[str]) -> Ways:
    rows = arguments_for_cpp({key: row.call for key, row in _collectives(keys).items()})
    for mpi in wanted:
        found = mpis.find(mpi, rows)
        yield Absent(MPIS[mpi], found) if isinstance(found, str) else found


def _floor(keys: list[str]) -> Ways:
    calls = dict.fromkeys(_collectives(keys), "floor")
    if calls and shutil.which("mpicxx") is None:
        yield Absent("Floor", "there is no mpicxx to build it with")
    elif calls:
        yield Contender("Floor", [build_from_c()], arguments_for_cpp(calls))
    if steps := [key for key in keys if key not in calls]:
        yield Contender("Floor", [sys.executable, *WORKER, "floor"], steps)


def install_horovod(prefix: Path) -> None:
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        sys.exit("Horovod comes from conda-forge, which needs micromamba, mamba or conda")
    packages = ["horovod=0.28.1", "pytorch=2.1.*=cpu*", "numpy<2"]
    create = [tool, "create", "--yes", "--prefix", str(prefix), "-c", "conda-forge"]
    if subprocess.run([*create, *packages]).returncode != 0:
        sys.exit(f"{tool} could not install {' '.join(packages)}")
